"""What `hopper/attention.cu` computes, as a Triton kernel for any NVIDIA GPU from Ampere on."""

import math

import triton
import triton.language as tl
from torch import Tensor

from kinoray.accel.attention.hopper import BLOCK

KEYS = 64
"""Half a block at a time, which keeps a head of 128 within the 99 KiB of a consumer GPU."""


def options(size: int) -> dict[str, int]:
    """Four warps are faster for both sizes of head on Hopper, but at 128 they spill elsewhere."""
    return {"num_warps": size // 16, "num_stages": 3}


@triton.jit(do_not_specialize=["tokens", "count", "length", "steps"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    kept: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    steps: tl.tensor,
    query_batch: tl.tensor,
    query_token: tl.tensor,
    query_head: tl.tensor,
    key_batch: tl.tensor,
    key_token: tl.tensor,
    key_head: tl.tensor,
    value_batch: tl.tensor,
    value_token: tl.tensor,
    value_head: tl.tensor,
    SCALE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One block of the `count` queries, over `steps` blocks of the `length` keys."""
    block, heads = tl.program_id(0), tl.num_programs(1)
    head, item = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    own, channels, within = item * heads + head, tl.arange(0, SIZE)[None, :], tl.arange(0, KEYS)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    is_query = rows < count
    if places is not None:
        rows = tl.load(places + rows, is_query, 0)
    rows, is_query = rows.to(tl.int64)[:, None], is_query[:, None]
    queries += item * query_batch + head * query_head
    query = tl.load(queries + rows * query_token + channels, is_query, 0)
    factor = tl.full((BLOCK,), SCALE, tl.float32)
    if scales is not None:
        level = tl.maximum(tl.max(tl.abs(query.to(tl.float32)), 1), 1e-12) / 127
        query = tl.floor(query.to(tl.float32) / level[:, None] + 0.5).to(tl.int8)
        factor *= level
        scales += own * tl.cdiv(length, BLOCK)
    if kept is not None:
        kept += (own * tl.num_programs(0) + block) * steps
    keys += item * key_batch + head * key_head
    values += item * value_batch + head * value_head

    highest = tl.full((BLOCK,), -float("inf"), tl.float32)
    total, mixed = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, SIZE), tl.float32)
    keys += within[:, None] * key_token + channels
    values += within[:, None] * value_token + channels
    parts: tl.constexpr = BLOCK // KEYS
    # Only the last block can be short, so it alone pays for masks.
    for IS_LAST in tl.static_range(2):
        for step in range((steps - 1) * parts * IS_LAST, (steps - 1 + IS_LAST) * parts):
            chosen = step // parts
            if kept is not None:
                chosen = tl.load(kept + chosen)
            first = (chosen * BLOCK + step % parts * KEYS).to(tl.int64)
            by = factor
            if scales is not None:
                by = factor * tl.load(scales + chosen)
            if IS_LAST:
                # The first part of a block always has a key, so no row's highest stays infinite.
                is_key = first + within < length
                key = tl.load(keys + first * key_token, is_key[:, None], 0)
                value = tl.load(values + first * value_token, is_key[:, None], 0)
                scores = tl.dot(query, key.T).to(tl.float32)
                scores = tl.where(is_key[None, :], scores, -float("inf"))
            else:
                key, value = (
                    tl.load(keys + first * key_token),
                    tl.load(values + first * value_token),
                )
                scores = tl.dot(query, key.T).to(tl.float32)
            higher = tl.maximum(highest, tl.max(scores, 1) * by)
            weights = tl.exp2(scores * by[:, None] - higher[:, None])
            fade = tl.exp2(highest - higher)
            mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None])
            total, highest = total * fade + tl.sum(weights, 1), higher
    out += ((item * tokens + rows) * heads + head) * SIZE + channels
    tl.store(out, mixed / total[:, None], is_query)


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    key_scales: Tensor | None,
    kept: Tensor | None = None,
    places: Tensor | None = None,
) -> None:
    """It takes the same arguments as `hopper.launch.launch`, except `value_scales`."""
    batch, tokens, heads, size = query.shape
    assert out.shape == query.shape and out.is_contiguous()
    count = tokens if places is None else len(places)
    steps = math.ceil(key.shape[1] / BLOCK) if kept is None else kept.shape[-1]
    tensors = query, key, value, out, key_scales, kept, places
    strides = [stride for each in (query, key, value) for stride in each.stride()[:3]]
    constants = math.log2(math.e) / math.sqrt(size), size, BLOCK, KEYS
    _attend[math.ceil(count / BLOCK), heads, batch](
        *tensors, tokens, count, key.shape[1], steps, *strides, *constants, **options(size)
    )
