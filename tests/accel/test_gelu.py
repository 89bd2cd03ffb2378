"""A feed-forward layer with its GELU folded in gives what diffusers' layer does."""

from copy import deepcopy

import pytest
import torch
from diffusers.models.attention import FeedForward

from kinoray.accel import gelu
from kinoray.accel.compile import compile_blocks
from kinoray.accel.layout import Layout
from kinoray.accel.quant.late_fp8 import Switch, SwitchedLinear
from tests.support.memory import error

KINDS = "gelu", "gelu-approximate"


def feed_forward(kind, **options):
    torch.manual_seed(0)
    return FeedForward(256, activation_fn=kind, **options).requires_grad_(False)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("switches", [(True, True), (True, False), (False, True)])
def test_either_layer_or_both_may_be_in_8_bits(kind, switches):
    stock, x = feed_forward(kind).cuda().bfloat16(), 5 * torch.randn(2, 77, 256).cuda().bfloat16()
    for layer, is_on in zip((stock.net[0].proj, stock.net[2]), switches, strict=True):
        layer.__class__, layer.switch = SwitchedLinear, Switch(is_on)
    gelu.fuse_gelu(fused := deepcopy(stock))
    assert type(fused) is gelu.FusedFeedForward and error(fused(x), stock(x)) < 0.02


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("bias", [True, False])
def test_the_device_that_will_compute_decides_and_not_where_the_weights_wait(device, bias):
    blocks = torch.nn.ModuleList([feed_forward("gelu", bias=bias)])
    network = torch.nn.ModuleDict({"blocks": blocks})
    compile_blocks(network, Layout(blocks=("blocks",)), torch.device(device))
    assert (gelu.FusedGelu in map(type, network.modules())) == (device == "cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bias", [True, False])
def test_on_a_gpu_only_the_tanh_form_with_a_bias_runs_inside_the_product(kind, bias, monkeypatch):
    calls, product = [], gelu.linear_gelu
    monkeypatch.setattr(gelu, "linear_gelu", lambda *given: calls.append(1) or product(*given))
    block, x = feed_forward(kind, bias=bias).cuda(), 5 * torch.randn(2, 77, 256, device="cuda")
    truth = block(x)
    gelu.fuse_gelu(block.bfloat16())
    assert error(block(x.bfloat16()), truth) < 0.01
    assert len(calls) == (bias and kind == "gelu-approximate")
