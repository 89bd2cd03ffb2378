"""The benchmarks run to their tables on tiny twins. GPU time is too dear to find a typo with."""

import subprocess
import sys

import pytest

from tests.media.making import encode, quadrants
from tests.support.graph import ROOT
from tests.support.twins import Model

pytestmark = pytest.mark.slow


def rows(*words):
    done = subprocess.run([sys.executable, "-m", *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    lines = [line for line in done.stdout.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_speed_adds_one_technique_at_a_time_and_serves_a_backlog():
    additions = ["--add", "offload=layers", "--add", "fp8=true"]  # on top of `fast`
    _, *contenders, _, served, lossless = rows(
        "benchmarks.speed", "tiny-anima:1:20", "--baselines=1", "--http", "--backlog=3", *additions
    )
    psnr = {row[1]: row[-1] for row in contenders}
    ladder = ["exact", "+ 8-bit attention", "+ fp8_after", "fast"]
    added = ["+ offload=layers", "+ fp8=true"]
    assert list(psnr) == ["stock diffusers", *ladder, *added, "exact, over HTTP"]
    assert psnr["exact"] != psnr["fast"] == psnr["+ offload=layers"] != psnr["+ fp8=true"]
    assert (served[1], lossless[1]) == (added[-1], "lossless")
    for row in served, lossless:
        assert 0 < float(row[2].removesuffix("%")) <= 100


def test_fit_serves_each_model_in_turn_with_the_given_options():
    options = "--speed=offload=layers", "--field=width=128"
    _, *models = rows("benchmarks.fit", "tiny-anima", "tiny-ltx-2", "--card-gib=24", *options)
    assert [row[:2] for row in models] == [["tiny-anima", "128x64x1"], ["tiny-ltx-2", "128x64x9"]]
    assert all("offload_layers" in row[3] and "denoise" in row[5] for row in models)


@pytest.mark.parametrize("model", ["tiny-wan-2.2-ti2v-5b", "tiny-ltx-2"])
def test_the_baseline_can_write_with_diffusers_own_writer(model, monkeypatch):
    import av
    from diffusers.utils import export_utils

    from benchmarks import contenders

    found = []

    def watched(writer):
        def write(*given, **named):
            writer(*given, **named)
            [path] = [each for each in given if isinstance(each, str)]
            with av.open(path) as file:
                found.append((file.streams.video[0].frames, len(file.streams.audio)))

        return write

    for name in "export_to_video", "encode_video":
        monkeypatch.setattr(export_utils, name, watched(getattr(export_utils, name)))
    twin = Model(model)
    for stock_writer in False, True:
        contenders.time_diffusers(twin.baseline, *twin.plan(), stock_writer=stock_writer)
    assert found == [(9, int("ltx" in model))]


def test_adapters_times_each_change_and_finds_the_base_unchanged():
    _, *jobs = rows("benchmarks.adapters", "--tiny", "--fp8", "--offload=layers")
    assert [row[-1] for row in jobs] == ["yes", "no", "no", "no", "yes"]
    assert all(float(row[1]) > 0 and row[-2] == "0" for row in jobs)


def test_attention_times_dense_and_sparse():
    _, *kernels = rows("benchmarks.attention", "--only", "demo")
    assert [row[1] for row in kernels] == ["dense, torch", "sparse, torch"]
    assert all(row[0].startswith("demo") and float(row[2]) > 0 for row in kernels)


def test_extend_serves_a_clip_and_describes_the_longer_one(tmp_path):
    clip = encode(tmp_path / "a.mp4", quadrants(12))
    options = "--model=tiny-ltx-2.3-distilled", "--seconds=1", "--shared"
    _, row = rows("benchmarks.extend", str(clip), *options)
    assert "0.50 s at 24 fps, without sound" in row[1] and "1.50 s at 24 fps, with sound" in row[2]
