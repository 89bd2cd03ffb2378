"""What lies between two branches of a block: the gated sum, a layer norm and its modulation.

Before layers that multiply in 8 bits, one kernel does all that and quantises the result. The
compiler's own kernel writes the result out in 16 bits first, and takes up to twice as long.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kinoray.accel.operators import opaque
from kinoray.accel.quant import fp8
from kinoray.accel.quant.fp8 import Quantised

WIDTHS = tuple(2**first + 2**second for first in range(13) for second in range(first + 1))
"""The kernel holds a token as two runs, each a power of two long, so that no thread idles."""

Normed = Tensor | Quantised


class Branch(NamedTuple):
    """A branch's result, which has yet to be added to the tokens."""

    result: Tensor
    gate: Tensor | None = None


def add(x: Tensor, branch: Branch, second: Tensor | None = None) -> Tensor:
    result, gate = branch
    return (x + (result if gate is None else _per_token(gate, second) * result)).to(x.dtype)


def add_and_norm(
    x: Tensor,
    branch: Branch | None,
    norm: Any,
    readers: Sequence[nn.Module],
    modulation: tuple[Tensor, Tensor] | None = None,
    second: Tensor | None = None,
) -> tuple[Tensor, Normed]:
    """The sum, and its norm for the linear layers that read it. `x` is [batch, tokens, width].

    `modulation` is a shift and a scale, whose precision the norm takes. With `second`, which is
    [tokens, 1], they and the gate have two rows, and each token takes the second where it is true.
    """
    result, gate = branch or (None, None)
    is_per_token = any(each is not None and each.ndim == 3 for each in (gate, *(modulation or ())))
    if _has_kernel(x, norm) and not is_per_token and all(map(fp8.is_on, readers)):
        gate = None if gate is None else gate.to(x.dtype)
        shift, scale = (each.to(x.dtype) for each in _with_weights(norm, *modulation or (0, 0)))
        total, values, scales = _on_gpu(x, result, gate, shift, scale, second, norm.eps)
        return x if branch is None else total, Quantised(values, scales, x.dtype)
    x = x if branch is None else add(x, branch, second)
    if modulation is None:
        return x, norm(x)
    shift, scale = (_per_token(each, second) for each in modulation)
    return x, (norm(x.to(scale.dtype)) * (1 + scale) + shift).to(x.dtype)


def projections(attention: Any) -> list[nn.Module]:
    """The readers in diffusers' self-attention."""
    return [attention.to_q, attention.to_k, attention.to_v]


def widening(feed_forward: Any) -> list[nn.Module]:
    """The reader in diffusers' feed-forward layer."""
    return [feed_forward.net[0].proj]


def _with_weights(norm: Any, shift: Any, scale: Any) -> tuple[Tensor, Tensor]:
    """One shift and one scale that also do what the norm's own weights would."""
    if norm.weight is None:
        return shift, scale
    return (1 + scale) * norm.bias + shift, (1 + scale) * norm.weight - 1


def _per_token(rows: Tensor, second: Tensor | None) -> Tensor:
    return rows if second is None else torch.where(second, rows[1], rows[0])


def _has_kernel(x: Tensor, norm: nn.Module) -> bool:
    fits = isinstance(norm, nn.LayerNorm) and norm.normalized_shape[0] in WIDTHS
    return fits and x.is_cuda and torch.compiler.is_compiling()


def _empty(x: Tensor, result: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(0 if result is None else x.shape), *fp8.empty_quantised(x)


@opaque("add_norm_quantise", _empty)
def _on_gpu(
    x: Tensor,
    result: Tensor | None,
    gate: Tensor | None,
    shift: Tensor,
    scale: Tensor,
    second: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from kinoray.accel import fused

    made = _empty(x, result)
    fused.add_norm_quantise((x, result, gate, shift, scale, second), eps, made)
    return made
