"""Linear layers that hold their weights, and multiply, in 8-bit floats.

Each row of a weight and each token of an input has a scale of its own. torchao runs the same
kernel, but only on a GPU and behind a tensor subclass. Here the weight is a plain tensor, which
offload can move and an adapter can replace, and a CPU can do the same arithmetic.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from kinoray.accel.layout import Layout, is_among
from kinoray.accel.lora.file import Change
from kinoray.accel.lora.patches import Beside, Patch, patched
from kinoray.accel.torch_private import recast, scaled_mm
from kinoray.errors import LoadError

FP8 = torch.float8_e4m3fn
LARGEST, MANTISSA_BITS, SMALLEST_NORMAL = 448.0, 3, 2.0**-6
GAP = 2 ** (10 - MANTISSA_BITS)
"""How many steps of a float16 lie between two 8-bit floats."""
MULTIPLE = 16
"""The kernel takes only weights whose sides are multiples of this."""


class Quantised(NamedTuple):
    """An input that the kernel before the layer has quantised. Give it only to one that `is_on`."""

    values: Tensor
    scales: Tensor
    """[tokens, 1]"""
    dtype: torch.dtype
    """What it stands for, and so the type of the layer's result."""


def empty_quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.new_empty(x.numel() // x.shape[-1], 1, dtype=torch.float32)
    return x.new_empty(x.shape, dtype=FP8), scales


@dataclass
class Switch:
    """One for all the layers of a denoiser. A compiled block has a graph for each position."""

    is_on: bool = False
    is_usable: bool = True


def is_on(layer: Any) -> bool:
    """Whether a linear layer of any kind multiplies in 8 bits in this step."""
    return hasattr(layer, "switch") and layer.switch.is_on


class Fp8Linear(nn.Linear):
    scale: Tensor
    """[1, outputs], in float32."""
    switch = Switch(is_on=True)

    def forward(self, x: Tensor) -> Tensor:
        return multiply(x, self.weight, self.scale, self.bias)

    def take(self, weight: Tensor) -> Tensor:
        """Keep the scales of a loaded weight, and give back its 8-bit values."""
        if weight.dtype == FP8:  # from an FP8 file, which brings its own scales
            return weight
        values, scale = quantise(weight)
        self.register_buffer("scale", scale.view(1, -1), persistent=False)
        return values

    def add(self, delta: Tensor) -> None:
        """Change the weight in place, computing on the device of `delta`."""
        given = self.weight.to(delta.device), self.scale.to(delta.device)
        weight, scale = adapted(*given, [Patch(Change("weight", delta))])
        self.weight.copy_(weight)
        self.scale.copy_(scale)


class StoredFp8Linear(Fp8Linear):
    """Holds an FP8 file's weight as it is, and widens it for each use unless `switch` is on.

    The result is that of the widened file in half the memory, since no input is quantised.
    """

    switch = Switch()
    beside: Beside

    def forward(self, x: Tensor) -> Tensor:
        if self.switch.is_on:
            return super().forward(x)
        return functional.linear(x, self.widened(x.dtype), self.bias)

    def widened(self, dtype: torch.dtype) -> Tensor:
        return self.beside.add_to((self.weight.float() * self.scale.t()).to(dtype))


def multiply(
    x: Tensor | Quantised, weight: Tensor, weight_scale: Tensor, bias: Tensor | None
) -> Tensor:
    """A linear layer's work, from an 8-bit weight and its [1, outputs] scales."""
    if isinstance(x, Quantised):
        shape, rows, scale = x.values.shape, x.values.view(-1, weight.shape[1]), x.scales
    else:
        shape, (rows, scale) = x.shape, quantise(x.reshape(-1, weight.shape[1]))
    if rows.is_cuda:
        # cuBLAS has no kernel with a bias for a few long rows. A layer that narrows them is
        # followed by a sum, into which the compiler moves its bias.
        inside, bias = (bias, None) if weight.shape[1] <= len(weight) else (None, bias)
        # The kernel wants its second operand by columns, which the transposed weight is.
        product = scaled_mm(
            rows, weight.t(), scale, weight_scale, inside, out_dtype=x.dtype, use_fast_accum=True
        )
    else:
        product = functional.linear(rows.float(), weight.float()) * scale * weight_scale
    product = (product if bias is None else product + bias).to(x.dtype)
    return product.view(*shape[:-1], len(weight))


def quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """8-bit [rows, columns], and the [rows, 1] scales that restore them."""
    # No product passes `LARGEST` by more than rounding, and a clamp would cost as much as the rest.
    scale = rows.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-12) / LARGEST
    return (rows.contiguous() * scale.reciprocal()).to(FP8), scale


def adapted(weight: Tensor, scale: Tensor, patches: Sequence[Patch]) -> list[Tensor]:
    """New 8-bit values and [1, outputs] scales, for a weight with these patches.

    Neighbouring 8-bit values lie 6-12% apart, more than most adapters move a weight, so rounding to
    the nearest would undo them. Rounding by a fixed draw keeps them on average. A row's scale grows
    only by a power of two, so a value that is not moved is not rounded again.
    """
    draw = _draw(math.gcd(len(weight), 64), weight.shape[1], weight.device)
    if len(patches) == 1 and (factors := patches[0].factors):
        # This runs before each block, so a bound stands in for a pass to find a row's largest.
        up, down = (each.to(weight.device).float() for each in factors[:2])
        reach = down.norm(dim=0).amax().clamp(min=1e-12)
        up = up * (factors[2] * reach / scale.t())
        shrink = _shrinking(LARGEST + up.norm(dim=1, keepdim=True))
        up, down = (up * shrink).half(), (down / reach).half()
        if weight.is_cuda:
            from kinoray.accel.quant.merge import merged  # Only a GPU's torch comes with Triton.

            return [merged(weight, shrink, up, down, draw, GAP), scale / shrink.view(1, -1)]
        rows = weight.half().mul_(shrink.half()).addmm_(up, down)
    else:
        rows = patched(weight.float().mul_(scale.t()), patches).div_(scale.t())
        shrink = _shrinking(rows.abs().amax(dim=1, keepdim=True).clamp(min=1))
        rows = rows.mul_(shrink).half()
    rows.view(torch.int16).view(-1, *draw.shape).add_(draw).bitwise_and_(-GAP)
    return [rows.to(FP8), scale / shrink.view(1, -1)]


def _shrinking(largest: Tensor) -> Tensor:
    """The power of two that brings each value into range, with a margin for rounding."""
    return (0.99 * LARGEST / largest).log2().floor().exp2()


@cache
def _draw(rows: int, columns: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(GAP, (rows, columns), generator=generator, dtype=torch.int16).to(device)


def use_fp8(
    skeleton: nn.Module, layout: Layout, device: torch.device, left_out: Sequence[str] = ()
) -> None:
    """Convert the blocks' layers before they are loaded, so that each is quantised as it comes."""
    for layer in layers_for("speed.fp8", skeleton, layout, device, left_out=left_out):
        _convert(layer, Fp8Linear)


def keep_stored(layer: nn.Linear) -> None:
    """Convert a skeleton's layer, so that it is loaded with the 8-bit values of the file."""
    if type(layer) is nn.Linear:  # `speed.fp8` has converted most already
        _convert(layer, StoredFp8Linear)
        vars(layer)["beside"] = Beside()


def _convert(layer: nn.Linear, kind: type[Fp8Linear]) -> None:
    recast(kind, layer)
    empty = torch.empty(layer.weight.shape, dtype=FP8, device="meta")
    layer.weight = nn.Parameter(empty, requires_grad=False)
    layer.register_buffer("scale", None, persistent=False)


def is_native(device: torch.device) -> bool:
    """Whether the device has instructions for 8-bit floats."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


def layers_for(
    setting: str,
    network: nn.Module,
    layout: Layout,
    device: torch.device,
    but: tuple[str, ...] = (),
    left_out: Sequence[str] = (),
) -> list[nn.Linear]:
    """The layers that can multiply in 8 bits, or an error that names the `setting`."""
    if device.type == "cuda" and not is_native(device):
        raise LoadError(
            f"`{setting}` needs an NVIDIA GPU of compute capability 8.9 or more, which "
            f"{torch.cuda.get_device_name(device)} is not; turn it off"
        )
    named = _named(network, layout, left_out)
    layers = [
        layer
        for block in layout.each_block(network)
        for name, layer in block.named_modules()
        if type(layer) in (nn.Linear, StoredFp8Linear)
        if not (is_among(name, layout.full_precision + but) or layer in named)
        if layer.in_features % MULTIPLE == layer.out_features % MULTIPLE == 0
    ]
    if named and not layers:
        raise LoadError(f"`speed.fp8_except` leaves no layer for `{setting}`")
    if not layers:
        raise LoadError(f"`{setting}` needs plain layers whose sizes are multiples of {MULTIPLE}")
    return layers


def _named(network: nn.Module, layout: Layout, patterns: Sequence[str]) -> set[nn.Module]:
    """The linear layers in whose names a pattern matches whole parts, between the dots."""
    layers = {name: each for name, each in network.named_modules() if isinstance(each, nn.Linear)}
    named: set[nn.Module] = set()
    for pattern in patterns:
        found = [name for name in layers if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not found:
            first = [name for name in layers if is_among(name, (f"{layout.blocks[0]}.0",))]
            raise LoadError(
                f"`speed.fp8_except`: no layer is named `{pattern}`; "
                f"the first block has {', '.join(first)}"
            )
        named.update(layers[name] for name in found)
    return named
