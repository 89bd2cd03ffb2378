"""Attention's second product in 8-bit floats. `test_hopper` has the kernel."""

import math

import pytest
import torch
from pydantic import ValidationError

from kinoray.accel import lossy
from kinoray.accel.attention import fp8_mixing, int8, kernels, sparse
from kinoray.accel.attention.dense import by_torch
from kinoray.models.speed import Speed
from tests.accel.attention.test_sparse import CLIP
from tests.accel.test_cache import denoise
from tests.support.memory import error
from tests.support.twins import Model

SCORES = {"int8_attention_after": 0}


def draw(*counts):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, count, 2, 64, generator=generator) for count in counts]


def beside_a_strong_key(query, key, value):
    """The first key weighs as much as all others, each of which is below E4M3's range beside it."""
    query, key = torch.zeros_like(query), torch.zeros_like(key)
    query[..., 0], key[:, 0, :, 0] = query.shape[3] ** 0.5, math.log(key.shape[1])
    value = value + 3
    value[:, 0] = 0
    return query, key, value


@pytest.mark.parametrize("sharpness", [0.3, 1, 3, 5])
def test_it_stays_within_5_percent_of_dense_with_8_bit_scores_too(sharpness):
    query, key, value = draw(300, 1345, 1345)
    query, key = sharpness * query, key + 20
    mixed = fp8_mixing.attend(*int8.rounded(query, key, sparse.BLOCK), value)
    assert 0.02 < error(mixed, by_torch(query, key, value)) < 0.05


def test_many_faint_keys_count_beside_a_strong_one():
    given = beside_a_strong_key(*draw(4, 30_000, 30_000))
    assert error(fp8_mixing.attend(*given), by_torch(*given)) < 0.01


@pytest.mark.parametrize("sparsity", [None, {"density": 0.5, "dense_steps": 0.5}])
def test_it_acts_after_its_share_of_the_steps(sparsity, small_blocks):
    def run(**speed):
        model = Model(
            "tiny-wan-2.2-t2v-a14b", speed=SCORES | speed | {"sparse_attention": sparsity}
        )
        saved = []
        model.latents(lambda step: saved.append(step.snapshot()()), **CLIP | steps)
        return saved, denoise(model, **CLIP | steps)

    steps = {"num_inference_steps": 4}
    (saved, made), (plain_steps, plain) = run(fp8_attention_after=0.75), run()
    assert [a == b for a, b in zip(saved, plain_steps, strict=True)] == [True, True, True, False]
    assert 0 < error(made.value, plain.value) < 0.05
    assert set(made.usage.techniques) - set(plain.usage.techniques) == {"fp8_attention"}


def test_another_kernel_leaves_it_out_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "attend", lambda *given, eight_bit, fp8: given[1] * (not fp8))
    lossy._say_once.cache_clear()
    approximations = lossy.Approximations(Speed(**SCORES, fp8_attention_after=0))
    with kernels.using(kernels.Kernels(None, "triton", None, 64)), approximations.step(1, 2, None):
        assert lossy.attend_video(*draw(2048, 2048, 2048), None).any()
    assert approximations.techniques == {"int8_attention"}
    assert "only the Hopper kernel" in caplog.text


def test_it_needs_8_bit_scores():
    with pytest.raises(ValidationError, match="needs `int8_attention_after`"):
        Speed(fp8_attention_after=0)
    assert Speed(preset="fast").fp8_attention_after == 0
    assert Speed(preset="fast", int8_attention_after=None).fp8_attention_after is None
