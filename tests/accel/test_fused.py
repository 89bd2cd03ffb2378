"""The kernel between a VAE's convolutions. `families/test_on_gpu` has it in a whole decoder."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import rms_norm, silu

from tests.support.graph import ROOT


def check(device):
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
