"""A Triton kernel that makes values ready to be mixed in 8-bit floats."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinoray.accel.attention.hopper import BLOCK, ONES


@triton.jit(do_not_specialize=["count"])
def _arrange(
    values: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ONES: tl.constexpr,
) -> None:
    head, block, item = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    own = (item * tl.num_programs(0) + head) * tl.num_programs(1) + block
    place, channels = tl.arange(0, BLOCK), tl.arange(0, SIZE)[None, :]
    # A thread gets two scores of every 8, and gives four weights of every 16.
    rows = block * BLOCK + place // 16 * 16 + place % 16 // 4 * 2 + place % 4 // 2 * 8 + place % 2
    tokens = rows.to(tl.int64)
    if order is not None:
        tokens = tl.load(order + rows, rows < count, 0)
    place, rows, tokens = place[:, None], rows[:, None], tokens[:, None]
    values += item * batch_stride + tokens * token_stride + head * head_stride + channels
    value = tl.load(values, rows < count, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(value)), 1e-12) / 448
    tl.store(scales + own, scale)
    out += own * (SIZE + ONES) * BLOCK + place
    tl.store(out + channels * BLOCK, (value * (1 / scale)).to(tl.float8e4nv))
    ones = tl.broadcast_to((rows < count).to(tl.float32), (BLOCK, ONES))
    tl.store(out + (SIZE + tl.arange(0, ONES)[None, :]) * BLOCK, ones.to(tl.float8e4nv))


def arrange(value: Tensor, order: Tensor | None) -> tuple[Tensor, Tensor]:
    """[batch, blocks * (head size + `ONES`), heads, `BLOCK`], and [batch, heads, blocks] scales.

    Each block is transposed, as the tensor cores need 8-bit operands.
    """
    batch, count, heads, size = value.shape
    blocks = math.ceil(count / BLOCK)
    out = value.new_empty((batch, heads, blocks * (size + ONES), BLOCK), dtype=torch.float8_e4m3fn)
    scales = value.new_empty((batch, heads, blocks), dtype=torch.float32)
    given = value, order, out, scales, count, *value.stride()[:3]
    _arrange[heads, blocks, batch](*given, size, BLOCK, ONES, num_warps=8)
    return out.transpose(1, 2), scales
