"""A feed-forward layer's GELU, over the widest tensor of a block, at less than a pass of its own.

In 16 bits cuBLAS applies it to the product as it leaves the tensor cores. In 8 bits it shares a
kernel with the next layer's quantising.
"""

from typing import Any

from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from torch import Tensor, nn

from kinoray.accel.operators import opaque
from kinoray.accel.quant import fp8
from kinoray.accel.quant.fp8 import Fp8Linear, Quantised, StoredFp8Linear
from kinoray.accel.quant.late_fp8 import SwitchedLinear
from kinoray.accel.torch_private import addmm_activation, recast

PLAIN = nn.Linear, Fp8Linear, StoredFp8Linear, SwitchedLinear


class FusedFeedForward(FeedForward):
    def forward(self, x: Tensor) -> Tensor:
        gelu, _, last, *_ = self.net  # The others are dropouts.
        if not fp8.is_on(last):
            return last(gelu(x))
        return last(Quantised(*gelu_quantise(gelu.proj(x)), x.dtype))


class FusedGelu(GELU):
    def forward(self, x: Tensor) -> Tensor:
        layer = self.proj
        if self.approximate == "tanh" and layer.bias is not None and not fp8.is_on(layer):
            weight = layer.widened(x.dtype) if isinstance(layer, StoredFp8Linear) else layer.weight
            return linear_gelu(x, weight, layer.bias)
        return super().forward(x)


@opaque("gelu_quantise", fp8.empty_quantised)
def gelu_quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    from kinoray.accel import fused

    made = fp8.empty_quantised(x)
    fused.gelu_quantise(x.contiguous(), *made)
    return made


# The compiler would take this product apart again.
@opaque("linear_gelu", lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(weight)))
def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rows = addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.t(), use_gelu=True)
    return rows.view(*x.shape[:-1], len(weight))


def fuse_gelu(block: nn.Module) -> None:
    """For a block that will run on a GPU, wherever its weights are now.

    Packed weights, and those spread over ranks, keep the stock layer.
    """
    each: Any
    for each in block.modules():
        if type(each) is FeedForward and type(gelu := each.net[0]) is GELU:
            layer = gelu.proj
            if type(layer) in PLAIN and type(layer.weight) is nn.Parameter:
                recast(FusedGelu, gelu)
                recast(FusedFeedForward, each)
