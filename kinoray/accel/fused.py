"""Triton kernels for the work between products, each of which holds whole rows and passes once.

They take contiguous tensors whose channels come last. Only a GPU's torch comes with Triton, so
import this module where it is called.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

VALUES = 4096
"""For each program of `join`."""


@triton.jit(do_not_specialize=["count"])
def _join(
    x: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    gamma: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    places, is_channel = rows * CHANNELS + channels, channels < CHANNELS
    is_value = is_channel & (rows < count)
    values = tl.load(x + places, is_value, 0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + channels, is_channel, 0)
    if skip is not None:
        values += tl.load(skip + places, is_value, 0)
    if gamma is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1) / CHANNELS + 1e-24)[:, None]
        values *= tl.load(gamma + channels, is_channel, 0)
        values = tl.fdiv(values, 1 + tl.exp(-values))
    tl.store(out + places, values, is_value)


def join(
    x: Tensor, bias: Tensor | None, skip: Tensor | None, gamma: Tensor | None, out: Tensor
) -> Tensor:
    """`x + bias + skip`, and with `gamma` that sum's RMS norm and SiLU. `out` may be `x`."""
    assert all(each is None or each.is_contiguous() for each in (x, skip, out))
    channels = x.shape[-1]
    count, width = x.numel() // channels, triton.next_power_of_2(channels)
    rows = max(VALUES // width, 1)
    with torch.cuda.device_of(x):
        _join[triton.cdiv(count, rows),](x, bias, skip, gamma, out, count, channels, width, rows)
    return out


@triton.jit
def _gelu_quantise(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    SLOPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, channels = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    places, is_channel = row * CHANNELS + channels, channels < CHANNELS
    y = tl.load(x + places, is_channel, 0).to(tl.float32)
    y = tl.fdiv(y, 1 + tl.exp2(y * (SLOPE + SLOPE * 0.044715 * y * y)))
    scale = tl.maximum(tl.max(tl.abs(y)), 1e-12) / 448
    tl.store(scales + row, scale)
    tl.store(out + places, (y * (1 / scale)).to(tl.float8e4nv), is_channel)


def gelu_quantise(x: Tensor, out: Tensor, scales: Tensor) -> None:
    """`fp8.quantise` of GELU's tanh form, which is within 0.0005 of its erf form."""
    count, channels = len(scales), x.shape[-1]
    width = triton.next_power_of_2(channels)
    slope = -math.sqrt(8 / math.pi) * math.log2(math.e)
    with torch.cuda.device_of(x):
        _gelu_quantise[count,](x, out, scales, slope, channels, width, num_warps=8)


@triton.jit
def _added(
    x: tl.tensor,
    result: tl.tensor,
    gate: tl.tensor,
    total: tl.tensor,
    places: tl.tensor,
    at: tl.tensor,
) -> tl.tensor:
    values = tl.load(x + places).to(tl.float32)
    if result is not None:
        more = tl.load(result + places).to(tl.float32)
        if gate is not None:
            more *= tl.load(gate + at)
        values += more
        tl.store(total + places, values)
    return values


@triton.jit(do_not_specialize=["tokens"])
def _add_norm_quantise(
    x: tl.tensor,
    result: tl.tensor,
    gate: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    second: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    EPS: tl.constexpr,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    start, own = row.to(tl.int64) * WIDTH, 0
    if second is not None:
        own = tl.load(second + row % tokens).to(tl.int32) * WIDTH
    i, j = tl.arange(0, FIRST), FIRST + tl.arange(0, WIDTH - FIRST)
    u = _added(x, result, gate, total, start + i, own + i)
    v = _added(x, result, gate, total, start + j, own + j)
    if CENTRED:
        mean = (tl.sum(u) + tl.sum(v)) / WIDTH
        u, v = u - mean, v - mean
    by = tl.rsqrt((tl.sum(u * u) + tl.sum(v * v)) / WIDTH + EPS)
    if scale is None:
        u, v = u * by, v * by
    else:
        u = u * (by + by * tl.load(scale + own + i)) + tl.load(shift + own + i)
        v = v * (by + by * tl.load(scale + own + j)) + tl.load(shift + own + j)
    unit = tl.maximum(tl.maximum(tl.max(tl.abs(u)), tl.max(tl.abs(v))), 1e-12) / 448
    tl.store(scales + row, unit)
    tl.store(out + start + i, (u * (1 / unit)).to(tl.float8e4nv))
    tl.store(out + start + j, (v * (1 / unit)).to(tl.float8e4nv))


def add_norm_quantise(
    given: tuple[Any, ...], eps: float, made: tuple[Tensor, ...], centred: bool = True
) -> None:
    """The tensors are those of the kernel, in its order. `norms.add_and_norm` describes them."""
    (batch, tokens, width), result = given[0].shape, given[1]
    tensors = [each if each is None else each.contiguous() for each in given]
    fixed = eps, centred, width, triton.next_power_of_2(width) // 2
    warps = 4 if result is not None and width > 4096 else 2
    with torch.cuda.device_of(made[0]):
        _add_norm_quantise[batch * tokens,](*tensors, *made, tokens, *fixed, num_warps=warps)


@triton.jit(do_not_specialize=["length"])
def _norm_and_turn(
    x: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    EPS: tl.constexpr,
    ACROSS: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    token, item = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    heads, channels = tl.arange(0, ROWS)[:, None], tl.arange(0, SIZE)
    places, is_head = heads * SIZE + channels[None, :], heads < HEADS
    x += (item * tl.num_programs(0) + token) * HEADS * SIZE
    values = tl.load(x + places, is_head, 0).to(tl.float32)
    squares = tl.sum(values * values, 1)
    if ACROSS:
        values *= tl.rsqrt(tl.sum(squares) / (HEADS * SIZE) + EPS)
        values *= tl.load(weight + places, is_head, 0)
    else:
        values *= tl.rsqrt(squares / SIZE + EPS)[:, None]
        values *= tl.load(weight + channels)[None, :]
    real, imaginary = tl.split(tl.reshape(values, (ROWS, SIZE // 2, 2)))
    turned = tl.reshape(tl.join(-imaginary, real), (ROWS, SIZE))
    values *= tl.load(cos + token * SIZE + channels)[None, :]
    values += turned * tl.load(sin + token * SIZE + channels)[None, :]
    tl.store(out + (item * length + token) * HEADS * SIZE + places, values, is_head)


def norm_and_turn(
    x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor, out: Tensor
) -> None:
    """Into the first tokens of `out`. The weight's length says whether the norm spans the heads."""
    batch, tokens, heads, size = x.shape
    rows = triton.next_power_of_2(heads)
    fixed = eps, len(weight) > size, heads, rows, size
    with torch.cuda.device_of(x):
        _norm_and_turn[tokens, batch](x, weight, cos, sin, out, out.shape[1], *fixed, num_warps=4)


@triton.jit(do_not_specialize=["batch", "tokens"])
def _norm_and_turn_halves(
    x: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    # A token's items run together, so that its tables, as large as itself, are fetched once.
    token, item = (tl.program_id(0) // batch).to(tl.int64), tl.program_id(0) % batch
    heads, channels = tl.arange(0, ROWS)[:, None], tl.arange(0, HALF)[None, :]
    places, is_head = heads * 2 * HALF + channels, heads < HEADS
    own = (item.to(tl.int64) * tokens + token) * HEADS * 2 * HALF + places
    angles = (token * HEADS + heads) * HALF + channels
    u = tl.load(x + own, is_head, 0).to(tl.float32)
    v = tl.load(x + own + HALF, is_head, 0).to(tl.float32)
    c, s = tl.load(cos + angles, is_head, 0), tl.load(sin + angles, is_head, 0)
    by = tl.rsqrt(tl.sum(u * u + v * v) / (HEADS * 2 * HALF) + EPS)
    u *= by * tl.load(weight + places, is_head, 0)
    v *= by * tl.load(weight + places + HALF, is_head, 0)
    tl.store(out + own, u * c - v * s, is_head)
    tl.store(out + own + HALF, v * c + u * s, is_head)


def norm_and_turn_halves(
    x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor, out: Tensor
) -> None:
    """The norm spans the heads, and the tables are [tokens, heads, half the head size]."""
    batch, tokens, heads, size = x.shape
    fixed = eps, heads, triton.next_power_of_2(heads), size // 2
    with torch.cuda.device_of(x):
        _norm_and_turn_halves[batch * tokens,](
            x, weight, cos, sin, out, batch, tokens, *fixed, num_warps=4
        )
