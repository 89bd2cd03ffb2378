"""Triton kernels that take one block of one head's keys each: to round them, and to weigh them."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinoray.accel.hopper import BLOCK
from kinoray.accel.int8 import centre_of


@triton.jit(do_not_specialize=["count"])
def _quantise(
    keys: tl.tensor,
    centres: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, block, item = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    own = item * tl.num_programs(0) + head
    rows, channels = (block * BLOCK + tl.arange(0, BLOCK)[:, None]).to(tl.int64), tl.arange(0, SIZE)
    keys += item * batch_stride + rows * token_stride + head * head_stride + channels
    key = tl.load(keys, rows < count).to(tl.float32) - tl.load(centres + own * SIZE + channels)
    key = tl.where(rows < count, key, 0)
    scale = tl.maximum(tl.max(tl.abs(key)), 1e-12) / 127
    tl.store(scales + own * tl.num_programs(1) + block, scale)
    level = tl.floor(key * (1 / scale) + 0.5).to(tl.int8)
    tl.store(levels + (own * count + rows) * SIZE + channels, level, rows < count)


def quantise(key: Tensor) -> tuple[Tensor, Tensor]:
    """8-bit [batch, tokens, heads, head size], and the scales as [batch, heads, blocks]."""
    batch, count, heads, size = key.shape
    blocks = math.ceil(count / BLOCK)
    levels = key.new_empty((batch, heads, count, size), dtype=torch.int8)
    scales = key.new_empty((batch, heads, blocks), dtype=torch.float32)
    given = key, centre_of(key).contiguous(), levels, scales, count, *key.stride()[:3]
    _quantise[heads, blocks, batch](*given, size, BLOCK, num_warps=8)
    return levels.transpose(1, 2), scales


@triton.jit
def _weigh(
    samples: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    block, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tokens, channels = (block * BLOCK + tl.arange(0, BLOCK)).to(tl.int64), tl.arange(0, SIZE)
    key = tl.load(keys + (tokens[:, None] * heads + head) * SIZE + channels)
    out += (head * tl.num_programs(0) + block).to(tl.int64) * count
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)
        places = (rows[:, None] * heads + head) * SIZE + channels
        scores = tl.dot(tl.load(samples + places, rows[:, None] < count, 0), key.T)
        highest = tl.max(scores, 1) * 1.44269504
        total = tl.sum(tl.exp2(scores * 1.44269504 - highest[:, None]), 1)
        tl.store(out + rows, (highest + tl.log2(total)) * 0.69314718, rows < count)


def weights(samples: Tensor, key: Tensor) -> Tensor:
    """[heads, samples, blocks]: the share of each sample's attention that each block gets."""
    count, heads, size = samples.shape
    blocks = len(key) // BLOCK
    logs = samples.new_empty((heads, blocks, count), dtype=torch.float32)
    _weigh[blocks, heads](samples.contiguous(), key.contiguous(), logs, count, size, BLOCK, 64)
    return logs.mT.softmax(dim=2)
