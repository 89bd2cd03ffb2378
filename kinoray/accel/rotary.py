"""The RMS norm of queries or keys, and then the rotary turn of pairs of their channels.

The compiler fetches each channel's neighbour by a load of its own, which is several times slower.
Where a head's halves pair up, it takes three passes.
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
    if _has_kernel(norm, x):
        return _on_gpu(x, norm.weight, norm.eps, *rotary, then)
    x = norm(x) if norm.weight.shape[0] == size else norm(x.flatten(2)).unflatten(2, (-1, size))
    x = apply_rotary_emb(x, rotary, sequence_dim=1)
    return x if then is None else torch.cat([x, then], dim=1)


def norm_and_turn_halves(norm: Any, x: Tensor, rotary: tuple[Tensor, Tensor]) -> Tensor:
    """The norm spans the heads, and each head has angles of its own for its two halves."""
    if _has_kernel(norm, x):
        return _halves_on_gpu(x, norm.weight, norm.eps, *rotary)
    (cos, sin), (first, second) = rotary, norm(x.flatten(2)).view_as(x).float().chunk(2, dim=-1)
    turned = first * cos - second * sin, second * cos + first * sin
    return torch.cat([half.to(x.dtype) for half in turned], dim=-1)


def _has_kernel(norm: Any, x: Tensor) -> bool:
    fits = type(norm) in PLAIN and not x.shape[-1] & x.shape[-1] - 1
    return fits and x.is_cuda and torch.compiler.is_compiling()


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


@opaque("norm_and_turn_halves", lambda x, *_: x.new_empty(x.shape))
def _halves_on_gpu(x: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    from kinoray.accel import fused

    out = x.new_empty(x.shape)
    fused.norm_and_turn_halves(x.contiguous(), weight, eps, cos.contiguous(), sin.contiguous(), out)
    return out
