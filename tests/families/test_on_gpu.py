"""The compiled bf16 path. Run with `pytest -m cuda` on a machine with a GPU."""

from unittest.mock import patch

import numpy as np
import pytest

from tests.support.twins import REPRESENTATIVES, Model, picture

pytestmark = pytest.mark.cuda


def error(frames, truth):
    return float(np.sqrt(np.mean((frames - truth) ** 2)))


@pytest.mark.parametrize("name", REPRESENTATIVES)
def test_compiled_steps_match_diffusers_without_waiting_or_recompiling(name, monkeypatch):
    import torch

    from kinoray.engine.sampling import Sampler

    torch.compiler.reset()
    model = Model(f"tiny-{name}")
    stock = model.stock().frames
    # bf16 rounds differently along each path, so the yardstick is what another seed changes.
    assert error(model.ours().frames, stock) < 0.15 * error(model.stock(seed=8).frames, stock)
    assert "compile" in model.denoiser.techniques

    run = Sampler.run

    def run_strictly(self, latents, step, *args, **kwargs):
        def strict_step(index, latents):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return step(index, latents)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return run(self, latents, strict_step, *args, **kwargs)

    monkeypatch.setattr(Sampler, "run", run_strictly)
    saved = []
    fields = {"prompt": 'a longer prompt, with a sign that reads "OPEN"', "num_inference_steps": 4}
    with torch.compiler.set_stance("fail_on_recompile"):
        whole = model.latents(lambda step: saved.append(step.snapshot()), **fields)
        resumed = model.latents(resume=saved[1](), **fields)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name",
    ["wan-2.2-t2v-a14b", "wan-2.2-ti2v-5b", "anisora-v1", "anima", "ltx-2", "ltx-2.3-distilled"],
)
def test_norms_that_quantise_lose_no_more_than_plain_8_bit_layers(name):
    import torch

    from kinoray.accel import fused

    torch.compiler.reset()
    is_per_token = "ti2v" in name  # With a picture, each token has a modulation of its own.

    def frames(**speed):
        pictures = [picture()] if is_per_token else None
        return Model(f"tiny-{name}", speed=speed).ours(pictures=pictures).frames

    exact, plain = frames(compile=False), frames(fp8=True, compile=False)
    with patch.object(fused, "add_norm_quantise", wraps=fused.add_norm_quantise) as kernel:
        assert error(frames(fp8=True), exact) < 1.5 * error(plain, exact)
    assert kernel.called != is_per_token


@pytest.mark.parametrize("name", ["wan-2.2-i2v-a14b", "wan-2.2-ti2v-5b"])
def test_wans_vae_gives_the_same_frames_on_our_kernels(name):
    import torch

    from kinoray.families.wan.vae import decode_runs

    vae = Model(f"tiny-{name}", speed={"vae_float32": True}).pipeline.vae.load(f"tiny-{name}").vae
    latents = torch.randn(vae.config.z_dim, 3, 7, 9, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fused, plain = (torch.cat(list(decode_runs(vae, latents, on)), 1) for on in (True, False))
    torch.testing.assert_close(fused, plain, rtol=0, atol=1e-4)
