"""The RMS norm of queries or keys, and then the rotary turn of their neighbouring channels.

The compiler fetches each channel's neighbour by a load of its own, which is several times slower.
"""

from typing import Any

import torch
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn

from kinoray.accel.operators import opaque

PLAIN = nn.RMSNorm, RMSNorm


def norm_and_turn(
    norm: Any, x: Tensor, rotary: tuple[Tensor, Tensor], then: Tensor | None = None
) -> Tensor:
    """`x` is [batch, tokens, heads, head size]. The tokens of `then` follow, as they are."""
    size = x.shape[-1]
    if x.is_cuda and torch.compiler.is_compiling() and type(norm) in PLAIN and not size & size - 1:
        return _on_gpu(x, norm.weight, norm.eps, *rotary, then)
    x = norm(x) if norm.weight.shape[0] == size else norm(x.flatten(2)).unflatten(2, (-1, size))
    x = apply_rotary_emb(x, rotary, sequence_dim=1)
    return x if then is None else torch.cat([x, then], dim=1)


def _empty(
    x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor, then: Tensor | None
) -> Tensor:
    batch, tokens, *heads = x.shape
    return x.new_empty(batch, tokens + (0 if then is None else then.shape[1]), *heads)


@opaque("norm_and_turn", _empty)
def _on_gpu(
    x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor, then: Tensor | None
) -> Tensor:
    from kinoray.accel import fused

    out = _empty(x, weight, eps, cos, sin, then)
    fused.norm_and_turn(x.contiguous(), weight, eps, cos.contiguous(), sin.contiguous(), out)
    if then is not None:
        out[:, x.shape[1] :] = then
    return out
