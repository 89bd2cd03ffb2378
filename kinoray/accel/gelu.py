"""A feed-forward layer's GELU, over the widest tensor of a block, at less than a pass of its own.

In 16 bits cuBLAS applies it to the product as it leaves the tensor cores. In 8 bits it shares a
kernel with the next layer's quantising.
"""

from typing import Any

import torch
from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from torch import Tensor, nn

from kinoray.accel.quant import fp8
from kinoray.accel.quant.fp8 import Fp8Linear, StoredFp8Linear
from kinoray.accel.quant.late_fp8 import SwitchedLinear
from kinoray.accel.torch_private import addmm_activation, recast

PLAIN = nn.Linear, Fp8Linear, StoredFp8Linear, SwitchedLinear


class FusedFeedForward(FeedForward):
    def forward(self, x: Tensor) -> Tensor:
        gelu, _, last, *_ = self.net  # The others are dropouts.
        if not _is_8_bit(last):
            return last(gelu(x))
        weight, scale = last.in_8_bits()
        return fp8.multiply(gelu.proj(x), weight, scale, last.bias, gelu_quantise)


class FusedGelu(GELU):
    def forward(self, x: Tensor) -> Tensor:
        layer = self.proj
        if self.approximate == "tanh" and layer.bias is not None and not _is_8_bit(layer):
            weight = layer.widened(x.dtype) if isinstance(layer, StoredFp8Linear) else layer.weight
            return linear_gelu(x, weight, layer.bias)
        return super().forward(x)


def _is_8_bit(layer: Any) -> bool:
    is_switched = isinstance(layer, SwitchedLinear | StoredFp8Linear)
    return layer.switch.is_on if is_switched else type(layer) is Fp8Linear


@torch.library.custom_op("kinoray::gelu_quantise", mutates_args=())
def gelu_quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    from kinoray.accel import fused

    return fused.gelu_quantise(rows.contiguous())


@gelu_quantise.register_fake
def _(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.new_empty(rows.shape[0], 1, dtype=torch.float32)
    return rows.new_empty(rows.shape, dtype=fp8.FP8), scales


# Opaque to the compiler, which would take the operator apart again.
@torch.library.custom_op("kinoray::linear_gelu", mutates_args=(), device_types="cuda")
def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rows = addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.t(), use_gelu=True)
    return rows.view(*x.shape[:-1], len(weight))


@linear_gelu.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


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
