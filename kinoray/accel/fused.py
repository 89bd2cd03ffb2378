"""Triton kernels for what lies between a VAE's convolutions, each in one pass over the memory.

They take contiguous tensors whose channels come last.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinoray.accel.compile import kernel_folder

VALUES = 4096
"""For each program."""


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
    kernel_folder()
    channels = x.shape[-1]
    count, width = x.numel() // channels, triton.next_power_of_2(channels)
    rows = max(VALUES // width, 1)
    with torch.cuda.device_of(x):
        _join[triton.cdiv(count, rows),](x, bias, skip, gamma, out, count, channels, width, rows)
    return out
