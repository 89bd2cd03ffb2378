"""The Triton kernels between products. `families/test_on_gpu` has them in whole models."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn.functional import gelu, rms_norm, silu

from kinoray.accel.quant.fp8 import Switch
from tests.support.interpreter import interpret


def check(device):
    for each in check_join, check_gelu, check_norm, check_rotary, check_halves:
        each(device)


def check_gelu(device):
    from kinoray.accel.gelu import gelu_quantise

    rows = 3 * torch.randn(5, 1200, device=device)
    rows[0, :2] = torch.tensor([-1e4, 200])
    check_quantised(*gelu_quantise(rows), gelu(rows, approximate="tanh"))
    # A row's scale shows its largest value in full precision.
    alone = torch.linspace(-6, 6, 97, device=device)[:, None]
    assert (448 * gelu_quantise(alone)[1] - gelu(alone).abs()).abs().max() < 0.0005


def check_norm(device):
    from diffusers.models.normalization import RMSNorm

    from kinoray.accel import norms

    reader = nn.Identity()
    reader.switch = Switch(is_on=True)
    for width, affine, gated, modulated, is_text in [
        (64, False, None, True, None),
        (80, False, True, True, None),
        (48, True, False, False, None),
        (48, True, True, True, torch.arange(7, device=device)[:, None] < 2),
        (64, RMSNorm, True, True, None),
        (80, RMSNorm, False, False, None),
    ]:
        x, result = 2 + torch.randn(2, 2, 7, width, device=device)
        norm = RMSNorm(width, 0.1, False) if affine is RMSNorm else nn.LayerNorm(width, 0.1, affine)
        for each in norm.to(device).requires_grad_(False).parameters():
            each.normal_()
        rows = torch.randn(1 if is_text is None else 2, 3, width, device=device).unbind(1)
        branch = None if gated is None else norms.Branch(result, rows[2] if gated else None)
        given = x, branch, norm, [reader], rows[:2] if modulated else None, is_text
        total, truth = norms.add_and_norm(*given)
        with patch.object(norms, "_has_kernel", return_value=True):
            summed, (values, scales, _) = norms.add_and_norm(*given)
        torch.testing.assert_close(summed, total)
        check_quantised(values.flatten(0, 1), scales, truth.flatten(0, 1))


def check_quantised(values, scales, truth):
    torch.testing.assert_close(448 * scales, truth.abs().amax(1, keepdim=True))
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


def check_halves(device):
    from diffusers.models.transformers.transformer_ltx2 import apply_split_rotary_emb

    from kinoray.accel.rotary import _halves_on_gpu

    x, weight = torch.randn(2, 7, 3, 16, device=device), torch.randn(48, device=device)
    tables = torch.randn(2, 7, 3, 8, device=device)
    theirs = tuple(each.transpose(0, 1).expand(2, -1, -1, -1) for each in tables)
    truth = apply_split_rotary_emb(rms_norm(x.flatten(2), [48], weight, 0.1), theirs)
    torch.testing.assert_close(_halves_on_gpu(x, weight, 0.1, *tables).flatten(2), truth)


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
    interpret(__name__, "check('cpu')")


@pytest.mark.cuda
def test_on_a_gpu():
    check("cuda")
