"""Attention to so few keys that a program holds them all, and streams the queries past them."""

import math

import triton
import triton.language as tl
from torch import Tensor

SHAPES = {128: (128, 8, 3), 256: (128, 8, 2)}
"""For each number of keys that it holds: the queries of a pass, the warps and the stages."""
QUERIES = 2560
"""For each program."""


@triton.jit(do_not_specialize=["tokens", "count", "length"])
def _attend_few(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    SCALE: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    head, start = tl.program_id(0) * SIZE, tl.program_id(1) * QUERIES
    item, channels, slots = tl.program_id(2).to(tl.int64), tl.arange(0, SIZE), tl.arange(0, KEYS)
    places = (item * count + tl.minimum(slots, length)[:, None]) * width + head + channels[None, :]
    # The slots after the prompt all hold the padding's key, and share its weight.
    share = tl.where(slots < length, 1, (count - length).to(tl.float32) / (KEYS - length))
    key, value = tl.load(keys + places), tl.load(values + places)
    value = (value * share[:, None]).to(value.dtype)
    rows = tl.arange(0, ROWS)[:, None]
    within = rows * width + channels[None, :]
    for first in range(start, tl.minimum(start + QUERIES, tokens), ROWS):
        own, is_query = (item * tokens + first) * width + head, rows < tokens - first
        scores = tl.dot(tl.load(queries + own + within, is_query, 0), key.T)
        weights = tl.exp2(scores * SCALE - tl.max(scores, 1)[:, None] * SCALE)
        # The last slot's weight also counts for the padding that has no slot.
        times = tl.where(slots == KEYS - 1, count - KEYS + 1, 1).to(tl.float32)
        total = tl.sum(weights * times[None, :], 1)
        mixed = tl.dot(weights.to(value.dtype), value)
        tl.store(out + own + within, mixed * (1 / total)[:, None], is_query)


def launch(query: Tensor, key: Tensor, value: Tensor, out: Tensor, length: int) -> None:
    """All are contiguous. The keys from `length` on are equal, and so are those values."""
    batch, tokens, heads, size = query.shape
    rows, warps, stages = SHAPES[held := min(each for each in SHAPES if each > length)]
    fixed = math.log2(math.e) / math.sqrt(size), size, held, rows, QUERIES
    given = query, key, value, out, tokens, key.shape[1], length, heads * size, *fixed
    _attend_few[heads, triton.cdiv(tokens, QUERIES), batch](
        *given, num_warps=warps, num_stages=stages
    )
