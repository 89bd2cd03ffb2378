"""A Triton kernel that makes keys ready for ours: in a new order, in 8 bits, or both."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinoray.accel.attention.hopper import BLOCK
from kinoray.accel.attention.int8 import centre_of


@triton.jit(do_not_specialize=["count", "length"])
def _arrange(
    keys: tl.tensor,
    order: tl.tensor,
    centres: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, block, item = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    own = item * tl.num_programs(0) + head
    rows, channels = (block * BLOCK + tl.arange(0, BLOCK)).to(tl.int64), tl.arange(0, SIZE)
    tokens = tl.minimum(rows, count - 1)
    if order is not None:
        tokens = tl.load(order + tokens)
    rows, tokens = rows[:, None], tokens[:, None]
    keys += item * batch_stride + tokens * token_stride + head * head_stride + channels
    key = tl.load(keys)
    if centres is not None:
        centred = key.to(tl.float32) - tl.load(centres + own * SIZE + channels)
        scale = tl.maximum(tl.max(tl.abs(centred)), 1e-12) / 127
        tl.store(scales + own * tl.num_programs(1) + block, scale)
        key = tl.floor(centred * (1 / scale) + 0.5).to(tl.int8)
    tl.store(out + (own * length + rows) * SIZE + channels, key, rows < length)


def arrange(
    key: Tensor, order: Tensor | None, eight_bit: bool, filled: bool = False
) -> tuple[Tensor, Tensor | None]:
    """[batch, tokens, heads, head size], and for 8 bits the scales as [batch, heads, blocks].

    With `filled`, copies of the last key complete its block.
    """
    batch, count, heads, size = key.shape
    blocks, centres, scales = math.ceil(count / BLOCK), None, None
    length = blocks * BLOCK if filled else count
    out = key.new_empty((batch, heads, length, size), dtype=torch.int8 if eight_bit else key.dtype)
    if eight_bit:
        centres = centre_of(key).contiguous()
        scales = key.new_empty((batch, heads, blocks), dtype=torch.float32)
    given = key, order, centres, out, scales, count, length, *key.stride()[:3]
    _arrange[heads, blocks, batch](*given, size, BLOCK, num_warps=8)
    return out.transpose(1, 2), scales
