"""Block-sparse attention among video tokens, with the blocks chosen from the data.

Tokens are put in an order in which neighbours in time and space share a block. For each head, a
block of queries keeps the blocks of keys that a few of its queries attend to most. Text stays
dense, as queries and as keys. One of our kernels runs the kept blocks, or else FlexAttention.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from kinoray.accel.attention import fp8_mixing, hopper, int8, kernels
from kinoray.accel.attention.dense import attend
from kinoray.accel.attention.tiling import Tiling, Video
from kinoray.accel.compile import compiled, varying

BLOCK = hopper.BLOCK
TILE = 4, 4, 8
"""The frames, rows and columns of a block, away from the video's edges."""
FEWEST_BLOCKS = 16
SAMPLES = 4
"""Queries that stand for a block. The mean query would miss attention that follows position."""


def is_long(tokens: int) -> bool:
    return tokens >= FEWEST_BLOCKS * BLOCK


def attend_sparsely(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    video: Video,
    density: float,
    out: Tensor,
    eight_bit: bool = False,
    fp8: bool = False,
) -> None:
    """All tensors are [batch, tokens, heads, head size]."""
    tiling = tiling_of(video, query.shape[1], query.device)
    if len(tiling.text):
        out[:, tiling.text] = attend(query[:, tiling.text], key, value)
    if name := kernels.name_for("sparse", query):
        keep = _kept_count(len(tiling.video), density)
        kernels.attend_sparsely(name, (query, key, value), tiling, keep, out, eight_bit, fp8)
        return
    on_cpu = partial(by_gathering, fp8=True) if fp8 else by_gathering
    kernel: Callable[..., Tensor] = by_flex if query.is_cuda else on_cpu
    keys = tiling.order[: key.shape[1]]
    for item, own in enumerate(out):
        scored = query[item, tiling.video], key[item, keys]
        scored = int8.rounded(*scored, BLOCK) if eight_bit else scored
        kept = choose_blocks(*scored, density)
        _wide(own)[tiling.video] = _wide(kernel(*scored, value[item, keys], kept).contiguous())


def _wide(tensor: Tensor) -> Tensor:
    """A scatter costs by the element, whatever its size."""
    return tensor.flatten(1).view(torch.int64)


def choose_blocks(query: Tensor, key: Tensor, density: float) -> Tensor:
    """[heads, blocks of queries, kept blocks of keys]. The keys beyond the queries are text."""
    video_blocks, blocks = len(query) // BLOCK, math.ceil(len(key) / BLOCK)
    samples = query[_samples(len(query), query.device).flatten()] * key.shape[2] ** -0.5
    scores = _weights(samples, key[: video_blocks * BLOCK]).unflatten(1, (-1, SAMPLES)).sum(2)
    best = scores.topk(_kept_count(len(query), density), sorted=False).indices
    rest = torch.arange(video_blocks, blocks, device=key.device).expand(*best.shape[:2], -1)
    return torch.cat([best, rest], dim=2).sort().values


def _kept_count(tokens: int, density: float) -> int:
    return math.ceil(density * (tokens // BLOCK))


def _samples(count: int, device: torch.device) -> Tensor:
    """Evenly spread over each block, at a stride that lines up with neither rows nor frames."""
    spread = torch.arange(SAMPLES, device=device) * (BLOCK * 2 // 7 + 1) + BLOCK // 16
    return (torch.arange(0, count, BLOCK, device=device)[:, None] + spread).clamp(max=count - 1)


def by_flex(query: Tensor, key: Tensor, value: Tensor, kept: Tensor) -> Tensor:
    counts = kept.new_full((1, *kept.shape[:2]), kept.shape[2], dtype=torch.int32)
    indices = pad(kept, (0, math.ceil(len(key) / BLOCK) - kept.shape[2]))[None].int()
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    if key.shape[2] > query.shape[2]:  # Text follows, and its length may follow the prompt.
        key, value, indices = varying(key, 2), varying(value, 2), varying(indices, 3)
    return _flex()(query, key, value, counts, indices)[0].transpose(0, 1)


def by_gathering(
    query: Tensor, key: Tensor, value: Tensor, kept: Tensor, fp8: bool = False
) -> Tensor:
    """The same result on a CPU, with nothing to compile."""
    heads, within = torch.arange(len(kept))[:, None], torch.arange(BLOCK)
    parts = []
    for queries, blocks in zip(query.split(BLOCK), kept.unbind(1), strict=True):
        tokens = (blocks[..., None] * BLOCK + within).flatten(1)
        tokens = tokens[:, tokens[0] < len(key)]  # Every head ends with the same short block.
        near = (each[tokens, heads].transpose(0, 1)[None] for each in (key, value))
        parts.append((fp8_mixing.attend if fp8 else attend)(queries[None], *near)[0])
    return torch.cat(parts)


@cache
def _flex() -> Callable[..., Any]:
    def run(query: Tensor, key: Tensor, value: Tensor, counts: Tensor, indices: Tensor) -> Any:
        lengths = query.shape[2], key.shape[2]
        mask = BlockMask.from_kv_blocks(
            counts, indices, BLOCK_SIZE=BLOCK, seq_lengths=lengths, compute_q_blocks=False
        )
        return flex_attention(query, key, value, block_mask=mask)

    return compiled(run)  # Uncompiled, FlexAttention ignores the blocks.


def _weights(samples: Tensor, key: Tensor) -> Tensor:
    """[heads, samples, blocks of keys]: each block's share of a sample's attention."""
    shares = (  # One head at a time, to bound the memory.
        (own @ keys.T).softmax(dim=1).unflatten(1, (-1, BLOCK)).sum(2, dtype=torch.float32)
        for own, keys in zip(samples.unbind(1), key.unbind(1), strict=True)
    )
    return torch.stack(list(shares))


@lru_cache(maxsize=4)
def tiling_of(video: Video, length: int, device: torch.device) -> Tiling:
    """Made without waiting for the device."""
    places = torch.arange(length, device=device)
    end = video.start + math.prod(video.grid)
    tile = places.new_zeros(())
    for size, side in zip(video.grid, TILE, strict=True):
        tile = tile[..., None] * math.ceil(size / side) + places[:size] // side
    tiled = video.start + tile.flatten().argsort(stable=True)
    text = torch.cat([places[: video.start], places[end:]])
    return Tiling(torch.cat([tiled, text]), tiled, text, tiled[_samples(len(tiled), device)])
