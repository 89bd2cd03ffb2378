"""`fp8.adapted` for a plain LoRA as one Triton kernel, where torch's calls make five passes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS, RANKS = 64, 128, 32


@triton.jit(do_not_specialize=["rank", "period"])
def _merge(
    weight: tl.tensor,
    shrink: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    draw: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rank: tl.tensor,
    period: tl.tensor,
    GAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    factor, rows = tl.load(shrink + rows, rows < height)[:, None], rows[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row, is_column, places = rows < height, columns < width, rows * width + columns
    change = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rank, RANKS):
        across, along = first + tl.arange(0, RANKS)[None, :], first + tl.arange(0, RANKS)[:, None]
        left = tl.load(up + rows * rank + across, is_row & (across < rank), 0)
        right = tl.load(down + along * width + columns, is_column & (along < rank), 0)
        change = tl.dot(left, right, change)
    values = tl.load(weight + places, is_row & is_column).to(tl.float32)
    values = (values * factor + change).to(tl.float16)
    bits = values.to(tl.int16, bitcast=True)
    bits = (bits + tl.load(draw + rows % period * width + columns, is_column)) & -GAP
    tl.store(out + places, bits.to(tl.float16, bitcast=True).to(tl.float8e4nv), is_row & is_column)


def merged(
    weight: Tensor, shrink: Tensor, up: Tensor, down: Tensor, draw: Tensor, gap: int
) -> Tensor:
    """`weight * shrink + up @ down` in float16, rounded to 8 bits by `draw`, whose rows repeat."""
    given = [each.contiguous() for each in (weight, shrink, up, down, draw)]
    out, (height, width) = torch.empty_like(given[0]), weight.shape
    with torch.cuda.device_of(weight):
        _merge[triton.cdiv(width, COLUMNS), triton.cdiv(height, ROWS)](
            *given, out, height, width, len(down), len(draw), gap, ROWS, COLUMNS, RANKS
        )
    return out
