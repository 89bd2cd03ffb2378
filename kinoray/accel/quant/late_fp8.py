"""Multiply in 8-bit floats only after the first steps, from weights that stay as they are.

The first steps lay out the scene, and there even rounding can tip a seed into another one. Later
steps only refine it. A weight is quantised for each use, so that no second copy is held, adapters
and offload see a plain layer, and a lossless request is exact.
"""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kinoray.accel.layout import Layout
from kinoray.accel.quant import fp8
from kinoray.accel.quant.fp8 import Switch as Switch
from kinoray.accel.torch_private import recast
from kinoray.models.speed import Speed

log = logging.getLogger(__name__)


class SwitchedLinear(nn.Linear):
    switch: Switch

    def forward(self, x: Tensor) -> Tensor:
        if not self.switch.is_on:
            return super().forward(x)
        weight, scale = fp8.quantise(self.weight)
        return fp8.multiply(x, weight, scale.view(1, -1), self.bias)


def wire_if_wanted(
    network: nn.Module, layout: Layout, device: torch.device, switch: Switch, speed: Speed
) -> None:
    """For every preset that a request may choose. A preset asks only for what the GPU has."""
    if all(each.fp8_after is None for each in speed.served()):
        return
    lacks_fp8 = device.type == "cuda" and not fp8.is_native(device)
    if lacks_fp8 and "fp8_after" not in speed.model_fields_set:
        log.warning("`speed.fp8_after` is left out of the preset: this GPU has no FP8")
        switch.is_usable = False
    else:
        wire(network, layout, device, switch, speed.fp8_except)


def wire(
    network: nn.Module,
    layout: Layout,
    device: torch.device,
    switch: Switch,
    left_out: Sequence[str] = (),
) -> None:
    idle = layout.outside_forward + layout.few_tokens  # These have no time to save.
    for layer in fp8.layers_for("speed.fp8_after", network, layout, device, idle, left_out):
        if not isinstance(layer, fp8.StoredFp8Linear):
            recast(SwitchedLinear, layer)
        vars(layer)["switch"] = switch
