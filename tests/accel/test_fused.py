"""The Triton kernels between products. `families/test_on_gpu` has them in whole models."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import gelu, rms_norm, silu

from tests.support.graph import ROOT


def check(device):
    for each in check_join, check_gelu, check_rotary:
        each(device)


def check_gelu(device):
    from kinoray.accel.gelu import gelu_quantise

    rows = 3 * torch.randn(5, 1200, device=device)
    rows[0, :2] = torch.tensor([-1e4, 200])
    values, scales = gelu_quantise(rows)
    truth = gelu(rows, approximate="tanh")
    torch.testing.assert_close(448 * scales, truth.amax(1, keepdim=True))
    # Not the largest error: the interpreter halves what it rounds up to a power of two.
    excess = (values.float() * scales - truth).abs() - truth.abs() / 16 - scales / 512
    assert excess.quantile(0.95) <= 0 and values.float().isfinite().all()


def check_rotary(device):
    from diffusers.models.embeddings import apply_rotary_emb

    from kinoray.accel.rotary import _on_gpu

    x, then = torch.randn(2, 12, 3, 16, device=device).split([7, 5], dim=1)
    rotary = tuple(torch.randn(2, 7, 16, device=device))
    for span in 16, 48:
        weight = torch.randn(span, device=device)
        normed = rms_norm(x.reshape(-1, span), [span], weight, 0.1).view(x.shape)
        truth = apply_rotary_emb(normed, rotary, sequence_dim=1)
        torch.testing.assert_close(_on_gpu(x, weight, 0.1, *rotary, None), truth)
        joined = torch.cat([truth, then], dim=1)
        torch.testing.assert_close(_on_gpu(x, weight, 0.1, *rotary, then), joined)


def check_join(device):
    from kinoray.accel.fused import join

    x, skip = torch.randn(2, 3, 5, 7, 96, device=device)
    bias, gamma = torch.randn(2, 96, device=device)
    out = torch.full((4, 5, 7, 96), torch.nan, device=device)
    activated = join(x, bias, None, gamma, out[:3])
    torch.testing.assert_close(activated, silu(rms_norm(x + bias, [96], gamma)))
    assert out[3].isnan().all()
    expected = x + bias + skip
    torch.testing.assert_close(join(x, bias, skip, None, x), expected)


@pytest.mark.slow
def test_in_tritons_interpreter():
    command = [sys.executable, "-c", f"from {__name__} import *; check('cpu')"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.cuda
def test_on_a_gpu():
    check("cuda")
