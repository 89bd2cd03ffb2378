"""Block-sparse attention among video tokens, with the blocks chosen from the data.

Tokens are put in an order in which neighbours in time and space share a block. For each head, a
block of queries keeps the blocks of keys that a few of its queries attend to most. Text stays
dense, as queries and as keys. On Hopper our kernel runs the kept blocks, and on other
cards FlexAttention.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from kinoray.accel import hopper, int8
from kinoray.accel.attention import attend
from kinoray.accel.compile import compiled, varying

BLOCK = hopper.BLOCK
TILE = 4, 4, 8
"""The frames, rows and columns of a block, away from the video's edges."""
FEWEST_BLOCKS = 16
SAMPLES = 4
"""Queries that stand for a block. The mean query would miss attention that follows position."""


@dataclass(frozen=True)
class Video:
    """What a family says of the tokens that attend to each other. Any others are text."""

    grid: tuple[int, ...]
    """Frames, rows and columns."""
    start: int = 0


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
    kernel: Callable[..., Tensor] | None = None,
) -> None:
    """All tensors are [tokens, heads, head size]. A benchmark may bring its own `kernel`."""
    count = math.prod(video.grid)
    order = _order(video, len(query), query.device)
    tiled, text, keys = order[:count], order[count:], order[: len(key)]
    if len(text):
        out[text] = attend(query[text][None], key[None], value[None])[0]
    query, key, value = query[tiled], key[keys], value[keys]
    kept = choose_blocks(query, key, density)
    if kernel is None and hopper.takes(query):
        from kinoray.accel.hopper import attention as ours

        mixed = ours.attend(query[None], key[None], value[None], kept, eight_bit)[0]
    else:
        kernel = kernel or (by_flex if query.is_cuda else by_gathering)
        scored = int8.rounded(query, key, BLOCK) if eight_bit else (query, key)
        mixed = kernel(*scored, value, kept)
    _wide(out)[tiled] = _wide(mixed.contiguous())


def _wide(tensor: Tensor) -> Tensor:
    """A scatter costs by the element, whatever its size."""
    return tensor.flatten(1).view(torch.int64)


def choose_blocks(query: Tensor, key: Tensor, density: float) -> Tensor:
    """[heads, blocks of queries, kept blocks of keys]. The keys beyond the queries are text."""
    video_blocks, blocks = len(query) // BLOCK, math.ceil(len(key) / BLOCK)
    # Evenly spread over a block, and a stride that lines up with neither its rows nor its frames.
    starts = torch.arange(0, len(query), BLOCK, device=query.device)[:, None]
    spread = torch.arange(SAMPLES, device=query.device) * (BLOCK * 2 // 7 + 1) + BLOCK // 16
    samples = query[(starts + spread).flatten().clamp(max=len(query) - 1)] * key.shape[2] ** -0.5
    scores = _weights(samples, key[: video_blocks * BLOCK]).unflatten(1, (-1, SAMPLES)).sum(2)
    best = scores.topk(math.ceil(density * video_blocks), sorted=False).indices
    rest = torch.arange(video_blocks, blocks, device=key.device).expand(*best.shape[:2], -1)
    return torch.cat([best, rest], dim=2).sort().values


def by_flex(query: Tensor, key: Tensor, value: Tensor, kept: Tensor) -> Tensor:
    counts = kept.new_full((1, *kept.shape[:2]), kept.shape[2], dtype=torch.int32)
    indices = pad(kept, (0, math.ceil(len(key) / BLOCK) - kept.shape[2]))[None].int()
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    if key.shape[2] > query.shape[2]:  # Text follows, and its length may follow the prompt.
        key, value, indices = varying(key, 2), varying(value, 2), varying(indices, 3)
    return _flex()(query, key, value, counts, indices)[0].transpose(0, 1)


def by_gathering(query: Tensor, key: Tensor, value: Tensor, kept: Tensor) -> Tensor:
    """The same result on a CPU, with nothing to compile."""
    heads, within = torch.arange(len(kept))[:, None], torch.arange(BLOCK)
    parts = []
    for queries, blocks in zip(query.split(BLOCK), kept.unbind(1), strict=True):
        tokens = (blocks[..., None] * BLOCK + within).flatten(1)
        tokens = tokens[:, tokens[0] < len(key)]  # Every head ends with the same short block.
        near = (each[tokens, heads].transpose(0, 1)[None] for each in (key, value))
        parts.append(attend(queries[None], *near)[0])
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
    if hopper.takes(samples):
        from kinoray.accel.hopper import keys

        return keys.weights(samples, key)
    shares = (  # One head at a time, to bound the memory.
        (own @ keys.T).softmax(dim=1).unflatten(1, (-1, BLOCK)).sum(2, dtype=torch.float32)
        for own, keys in zip(samples.unbind(1), key.unbind(1), strict=True)
    )
    return torch.stack(list(shares))


@lru_cache(maxsize=4)
def _order(video: Video, length: int, device: torch.device) -> Tensor:
    """The video's tokens tile by tile, and then the text's. Made without waiting for the device."""
    places = torch.arange(length, device=device)
    end = video.start + math.prod(video.grid)
    tile = places.new_zeros(())
    for size, side in zip(video.grid, TILE, strict=True):
        tile = tile[..., None] * math.ceil(size / side) + places[:size] // side
    tiled = video.start + tile.flatten().argsort(stable=True)
    return torch.cat([tiled, places[: video.start], places[end:]])
