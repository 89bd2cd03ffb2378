"""`sparse.choose_blocks` as two Triton kernels. In torch's calls, launching takes most of it."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinoray.accel.attention.hopper import BLOCK

ROWS, RUN = 64, 32
"""The samples, and the blocks of keys, of one program of `_weigh`."""


@triton.jit(do_not_specialize=["count", "blocks", "scale_stride"])
def _weigh(
    samples: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    scale_stride: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """The base-2 logarithm of the weight that each sample gives to each block of keys."""
    first, own = tl.program_id(1) * RUN, tl.program_id(2).to(tl.int64)
    rows, channels = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, SIZE)
    item, head = own // HEADS, own % HEADS
    samples += ((item * count + rows[:, None]) * HEADS + head) * SIZE + channels
    query, factor = tl.load(samples, rows[:, None] < count, 0), tl.full((ROWS,), SCALE, tl.float32)
    if scales is not None:
        unit = tl.maximum(tl.max(tl.abs(query.to(tl.float32)), 1), 1e-12) / 127
        query, factor = tl.floor(query * (1 / unit)[:, None] + 0.5).to(tl.int8), factor * unit
    keys += item * batch_stride + head * head_stride
    for block in range(first, tl.minimum(first + RUN, blocks)):
        tokens, by = block * BLOCK + tl.arange(0, BLOCK), factor
        if order is not None:
            tokens = tl.load(order + tokens)
        if scales is not None:
            by = factor * tl.load(scales + own * scale_stride + block)
        scores = tl.dot(query, tl.load(keys + tokens[:, None] * token_stride + channels).T)
        highest = tl.max(scores, 1).to(tl.float32) * by
        total = tl.sum(tl.exp2(scores.to(tl.float32) * by[:, None] - highest[:, None]), 1)
        tl.store(
            out + (own * blocks + block) * count + rows, highest + tl.log2(total), rows < count
        )


@triton.jit(do_not_specialize=["blocks", "keep", "rest"])
def _choose(
    logs: tl.tensor,
    kept: tl.tensor,
    blocks: tl.tensor,
    keep: tl.tensor,
    rest: tl.tensor,
    SAMPLES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """For one block of queries: the `keep` best of `blocks`, rising, and the `rest` after them."""
    block, query_blocks, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    each = tl.arange(0, WIDTH)
    logs += ((head * blocks + each[:, None]) * query_blocks + block) * SAMPLES
    levels = tl.load(logs + tl.arange(0, SAMPLES), each[:, None] < blocks, -float("inf"))
    weights = tl.exp2(levels - tl.max(levels, 0)[None, :])
    shares = tl.sum(weights / tl.sum(weights, 0)[None, :], 1)
    # Floats without a sign order as their bits do, so even NaN leaves exactly `keep` blocks.
    bits = tl.where(each < blocks, shares.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    least = tl.full((), 0, tl.int32)
    for bit in tl.static_range(30, -1, -1):
        higher = least + (1 << bit)
        least = tl.where(tl.sum((bits >= higher).to(tl.int32)) >= keep, higher, least)
    above, tied = bits > least, bits == least
    chosen = above | (tied & (tl.cumsum(tied.to(tl.int32)) <= keep - tl.sum(above.to(tl.int32))))
    kept += (head * query_blocks + block) * (keep + rest)
    tl.store(kept + tl.cumsum(chosen.to(tl.int32)) - 1, each, chosen)
    for index in range(rest):
        tl.store(kept + keep + index, blocks + index)


def choose_blocks(
    samples: Tensor,
    key: Tensor,
    order: Tensor | None,
    blocks: int,
    keep: int,
    scales: Tensor | None = None,
) -> Tensor:
    """[batch, heads, blocks of queries, kept blocks], among the keys as `order` has them.

    `samples` is [batch, blocks of queries, queries, heads, head size]. Of the first `blocks` blocks
    of keys, `keep` are kept, and so are all after them. With `scales`, the keys are in 8 bits, as
    `keys.arrange` leaves them.
    """
    batch, query_blocks, per_block, heads, size = samples.shape
    count, rest = query_blocks * per_block, math.ceil(key.shape[1] / BLOCK) - blocks
    logs = key.new_empty((batch, heads, blocks, count), dtype=torch.float32)
    kept = key.new_empty((batch, heads, query_blocks, keep + rest), dtype=torch.int32)
    given = samples.contiguous(), key, order, scales, logs, count, blocks, blocks + rest
    fixed = math.log2(math.e) / math.sqrt(size), heads, size, BLOCK, ROWS, RUN
    grid = triton.cdiv(count, ROWS), triton.cdiv(blocks, RUN), batch * heads
    _weigh[grid](*given, *key.stride()[:3], *fixed)
    sizes = blocks, keep, rest, per_block, triton.next_power_of_2(blocks)
    _choose[query_blocks, batch * heads](logs, kept, *sizes, num_warps=1)
    return kept
