"""Time one request in this process: by stock diffusers, by tuned diffusers, and by our stages."""

import gc
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from diffusers.utils import export_utils
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm.std import tqdm

from kinoray.accel.attention.dense import FASTEST_FIRST
from kinoray.engine.local import LocalPipeline
from kinoray.evaluation.baseline import Baseline, Reference
from kinoray.media.output import Sound, write_output
from kinoray.media.pictures import fit, open_picture
from kinoray.models.request import Plan

COMPARED_FRAMES = 5
ROUNDS, ROUND_SECONDS = 3, 0.06


@dataclass
class Timing:
    encode: float
    steps: list[float]
    decode: float
    """From the last step to the finished file."""
    request: float
    peak_gib: float
    decode_gib: float = 0
    """What decoding takes beside the weights."""
    frames: np.ndarray | None = field(default=None, repr=False)
    skipped: float = 0
    """The share of the steps that a cache skipped."""

    @property
    def step(self) -> float:
        return statistics.median(self.steps)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def race(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Median milliseconds. The calls take turns, since a GPU's clock falls as it heats."""

    def seconds(call: Callable[[], object], times: int) -> float:
        started = now()
        for _ in range(times):
            call()
        return (now() - started) / times

    for call in calls.values():
        call()
    counts = {name: math.ceil(ROUND_SECONDS / seconds(call, 1)) for name, call in calls.items()}
    rounds = [{name: seconds(calls[name], counts[name]) for name in calls} for _ in range(ROUNDS)]
    return {name: 1000 * statistics.median(each[name] for each in rounds) for name in calls}


def _peak_gib() -> float:
    """Since the last call."""
    if not torch.cuda.is_available():
        return 0
    peak = torch.cuda.max_memory_allocated() / 2**30
    torch.cuda.reset_peak_memory_stats()
    return peak


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def time_ours(pipeline: LocalPipeline, plan: Plan, pictures: list[bytes]) -> Timing:
    marks: list[float] = []
    kept: list[np.ndarray] = []

    def keep(runs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for run in runs:
            kept.extend(run[: COMPARED_FRAMES - len(kept)])
            yield run

    def write(folder: Path, plan: Plan, runs: Any, sound: Sound | None) -> dict[str, Path]:
        return write_output(folder, plan, keep(runs), sound)

    with tempfile.TemporaryDirectory() as folder, patch("kinoray.engine.vae.write_output", write):
        started = now()
        usage = dict(
            pipeline.render(plan, pictures, Path(folder), lambda _: marks.append(now())).usage
        )
        request = now() - started
    later = list(np.diff(marks))
    return Timing(
        encode=sum(used.seconds for stage, used in usage.items() if stage.startswith("encode")),
        steps=[usage["denoise"].seconds - sum(later), *later],
        decode=usage["decode"].seconds,
        request=request,
        peak_gib=max(used.peak_memory_mb for used in usage.values()) / 1024,
        decode_gib=(usage["decode"].peak_memory_mb - torch.cuda.memory_allocated() / 2**20) / 1024,
        frames=np.stack(kept),
        skipped=usage["denoise"].steps_skipped / plan.steps_per_output,
    )


def time_diffusers(
    baseline: Baseline, plan: Plan, pictures: list[bytes], stock_writer: bool = False
) -> Timing:
    """Every pipeline counts its steps on a progress bar, so the bar marks the stages."""
    marks: list[float] = []
    peaks: list[float] = []

    def from_pipeline() -> bool:  # the compiler has progress bars too
        return sys._getframe(2).f_globals["__name__"].startswith("diffusers.")

    def enter(bar: Any) -> Any:
        if not marks and from_pipeline():
            marks.append(now())
        return bar

    def update(bar: Any, steps: int = 1) -> None:
        if from_pipeline():
            marks.append(now())
            peaks.append(_peak_gib())

    _peak_gib()
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(tqdm, "__enter__", enter),
        patch.object(tqdm, "update", update),
    ):
        started = now()
        made = baseline(plan, [fit(open_picture(d), plan.width, plan.height) for d in pictures])
        rate = baseline.spec.audio_sample_rate
        sound = Sound(made.audio, rate) if made.audio is not None and rate else None
        if stock_writer and plan.kind == "video":
            _export(made, plan.fps, rate, f"{folder}/video.mp4")
        else:
            write_output(Path(folder), plan, [_levels(made.frames)], sound)
        ended = now()
    peaks.append(_peak_gib())
    if len(marks) != plan.total_steps + 1:
        raise RuntimeError(f"saw {len(marks) - 1} steps of {plan.total_steps}")
    return Timing(
        encode=marks[0] - started,
        steps=list(np.diff(marks)),
        decode=ended - marks[-1],
        request=ended - started,
        peak_gib=max(peaks),
        decode_gib=peaks[-1] - torch.cuda.memory_allocated() / 2**30,
        frames=_levels(made.frames[:COMPARED_FRAMES]),
    )


def _levels(frames: np.ndarray) -> np.ndarray:
    return (frames * 255).round().astype(np.uint8)


def _export(made: Reference, fps: float, rate: int | None, path: str) -> None:
    """As diffusers' examples save a clip, without sound and with it."""
    if made.audio is None:
        import imageio_ffmpeg  # noqa: F401 (without it, diffusers would time another codec)

        # Otherwise it runs Python in a fork, which can hang on a lock of another thread.
        with patch.dict(os.environ, IMAGEIO_FFMPEG_NO_PREVENT_SIGINT="1"):
            export_utils.export_to_video(made.frames, path, fps)
    else:
        export_utils.encode_video(made.frames, fps, path, torch.from_numpy(made.audio), rate)


def transformers_of(baseline: Baseline) -> list[Any]:
    found = (getattr(baseline.pipeline, name, None) for name in ("transformer", "transformer_2"))
    return [network for network in found if network is not None]


@contextmanager
def largest_attention() -> Iterator[list[Callable[[], Any]]]:
    """Catch the costliest attention call made inside, so that each backend can be tried on it."""
    attend, largest = functional.scaled_dot_product_attention, 0
    caught: list[Callable[[], Any]] = []

    def spy(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal largest
        size = query.shape[-2] * key.shape[-2]
        if query.shape[1] > 1 and size > largest:  # a VAE's attention has one head
            largest, caught[:] = size, [lambda: attend(query, key, value, *args, **kwargs)]
        return attend(query, key, value, *args, **kwargs)

    with patch.object(functional, "scaled_dot_product_attention", spy):
        yield caught


def fastest_backends(call: Callable[[], Any]) -> list[SDPBackend]:
    """The backends that diffusers offers without further packages, fastest first for `call`."""

    def seconds(backend: SDPBackend) -> float:
        try:
            with sdpa_kernel(backend):
                call()
                started = now()
                call()
                return now() - started
        except RuntimeError:  # this backend cannot take these arguments
            return float("inf")

    return [*sorted(FASTEST_FIRST[:-1], key=seconds), SDPBackend.MATH]
