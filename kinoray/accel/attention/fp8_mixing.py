"""Attention whose weights and values are 8-bit floats, as `hopper/softmax_fp8.cuh` has them.

Here the same rounding is done in torch, so that its drift can be measured on a CPU.
"""

import math

import torch
from torch import Tensor

from kinoray.accel.attention.hopper import BLOCK
from kinoray.accel.quant.fp8 import FP8, LARGEST

LARGEST_BITS, BITS_TO_DOUBLE = 126, 8


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """All are [batch, tokens, heads, head size]."""
    queries, keys, values = (each.float().transpose(1, 2) for each in (query, key, value))
    queries = queries * (math.log2(math.e) / math.sqrt(query.shape[-1]))
    decoded = torch.arange(LARGEST_BITS + 1, device=query.device).byte().view(FP8).float()
    mixed, total = torch.zeros_like(queries), torch.zeros_like(queries[..., :1])
    reference = torch.full_like(total, -math.inf)
    for own_keys, own_values in zip(keys.split(BLOCK, 2), values.split(BLOCK, 2), strict=True):
        levels = queries @ own_keys.mT
        top = levels.amax(dim=-1, keepdim=True)
        bits = levels.sub_(top).mul_(BITS_TO_DOUBLE).add_(LARGEST_BITS).round_()
        weights = decoded[bits.nan_to_num_(0).clamp_(min=0).int()]
        scale = own_values.abs().amax(dim=(2, 3), keepdim=True).clamp(min=1e-12) / LARGEST
        higher = reference.maximum(top)
        fade, gain, reference = (reference - higher).exp2(), (top - higher).exp2(), higher
        mixed = mixed * fade + weights @ (own_values / scale).to(FP8).float() * (gain * scale)
        total = total * fade + weights.sum(dim=-1, keepdim=True) * gain
    return (mixed / total).transpose(1, 2).to(query.dtype).contiguous()
