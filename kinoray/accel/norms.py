"""What lies between two branches of a block: the gated sum, a norm and its modulation.

Before layers that multiply in 8 bits, one kernel does all that and quantises the result. The
compiler's own kernel writes the result out in 16 bits first, and takes up to twice as long.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from diffusers.models.normalization import RMSNorm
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
    rows = [each for each in (gate, *(modulation or ())) if each is not None]
    is_per_token = second is None and any(each.shape[:-1].numel() > 1 for each in rows)
    if _has_kernel(x, norm) and not is_per_token and all(map(fp8.is_on, readers)):
        given = gate, *_with_weights(norm, modulation)
        gate, shift, scale = (each if each is None else each.to(x.dtype) for each in given)
        form = norm.eps, isinstance(norm, nn.LayerNorm)
        total, values, scales = _on_gpu(x, result, gate, shift, scale, second, *form)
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


def _with_weights(norm: Any, modulation: tuple[Tensor, Tensor] | None) -> tuple[Any, Any]:
    """One shift and one scale that also do what the norm's own weights would."""
    if norm.weight is None:
        return modulation or (None, None)
    shift, scale = modulation or (0, 0)
    return (1 + scale) * norm.bias + shift, (1 + scale) * norm.weight - 1


def _per_token(rows: Tensor, second: Tensor | None) -> Tensor:
    return rows if second is None else torch.where(second, rows[1], rows[0])


def _has_kernel(x: Tensor, norm: nn.Module) -> bool:
    is_known = isinstance(norm, nn.LayerNorm) or (type(norm) is RMSNorm and norm.weight is None)
    return is_known and x.shape[-1] in WIDTHS and x.is_cuda and torch.compiler.is_compiling()


def _empty(x: Tensor, result: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(0 if result is None else x.shape), *fp8.empty_quantised(x)


@opaque("add_norm_quantise", _empty)
def _on_gpu(
    x: Tensor,
    result: Tensor | None,
    gate: Tensor | None,
    shift: Tensor | None,
    scale: Tensor | None,
    second: Tensor | None,
    eps: float,
    centred: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    from kinoray.accel import fused

    made = _empty(x, result)
    fused.add_norm_quantise((x, result, gate, shift, scale, second), eps, made, centred)
    return made
