"""The finisher in a process: lossless segments in, and files of the exact format out.

It belongs to no model. Only a few frames are in it at a time.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kinoray.accel.memory.process import OnWait
from kinoray.accel.tensors import require_finite
from kinoray.config.finishing import FinishingSettings, name_of
from kinoray.engine import joining, rife
from kinoray.engine.inputs import File, Inputs
from kinoray.engine.upscaler import Upscaler
from kinoray.errors import KinorayError, NeedsOperator, Outage, OutOfMemory
from kinoray.jobs.faults import sort
from kinoray.loading.loader import Loader
from kinoray.media.delivery import Delivery
from kinoray.media.output import write_output
from kinoray.media.pictures import cover
from kinoray.media.retime import Retiming, conform_frames
from kinoray.models.progress import Result, Usage
from kinoray.models.request import Finish, Plan
from kinoray.models.source import Source

WORKING_BYTES = 4 << 30
"""What it asks of a GPU that it shares, for the networks and one frame's work. An estimate."""
MOST_THREADS = 8
"""For each of retiming and scaling. Each thread holds frames, and the encoder needs cores too."""

Files = dict[str, Path]


class FinisherEngine:
    ranks = 1

    def __init__(self, settings: FinishingSettings, loader: Loader | None = None) -> None:
        self.loader = loader or Loader.detect()
        self.on_wait: OnWait | None = None
        self.job_id: str | None = None
        self._settings = settings
        self._networks: dict[str, Any] = {}

    def is_ready(self, model: str) -> bool:
        return True

    def make_ready(self, model: str) -> None:
        """Its networks are small, and are loaded by the first job that needs them."""

    def finish(
        self,
        plan: Plan,
        files: Sequence[File],
        segments: Sequence[File],
        folder: Path,
        tick: Callable[[], object] = lambda: None,
    ) -> Result[Files]:
        """Write one output. `tick` is called for each frame, and may raise to stop the work."""
        asked, device = time.perf_counter(), self.loader.device
        read = plan if plan.windows else plan.model_copy(update={"inputs": ()})
        inputs, finish = Inputs(read, files if plan.windows else ()), plan.finish
        on_gpu = bool(finish and (finish.rife or finish.upscaler)) and device.type == "cuda"
        with ExitStack() as stack, torch.no_grad():
            frames: Iterator[np.ndarray] = (run[0] for run in joining.frames(inputs, segments))
            if finish:
                frames = self._conformed(plan, finish, frames, stack)
            started = time.perf_counter()
            if on_gpu:
                torch.cuda.reset_peak_memory_stats(device)

            def runs() -> Iterator[np.ndarray]:
                for levels in frames:
                    tick()
                    yield levels[None]

            try:
                written = write_output(folder, plan, runs(), joining.sound(inputs, segments))
            except torch.OutOfMemoryError:
                message = f"the finisher ran out of memory on frames of {plan.width}x{plan.height}"
                raise OutOfMemory(f"{message}; ask for less") from None
        peak = torch.cuda.max_memory_allocated(device) / 2**20 if on_gpu else 0
        seconds = time.perf_counter() - started
        usage = Usage(seconds, started - asked, peak, on_gpu, _techniques(plan), None)
        return Result(written, usage)

    def _conformed(
        self, plan: Plan, finish: Finish, frames: Iterator[np.ndarray], stack: ExitStack
    ) -> Iterator[np.ndarray]:
        device = self.loader.device
        between = self._network("rife", finish.rife)
        upscaler = self._network("upscaler", finish.upscaler)
        if modules := [each for each in (between, upscaler and upscaler.module) if each]:
            stack.enter_context(self.loader.borrow(WORKING_BYTES, self.on_wait))
            for module in modules:
                stack.callback(module.cpu)
                module.to(device)

        def interpolated(one: np.ndarray, other: np.ndarray, share: float) -> np.ndarray:
            pair = _tensor(one, device), _tensor(other, device)
            return _levels(between(*pair, share, finish.rife_scale))

        def enlarged(levels: np.ndarray) -> np.ndarray:
            large = upscaler(_tensor(levels, device))
            size = cover((plan.width, plan.height), finish.width, finish.height)[::-1]
            if size[0] < large.shape[2]:  # Here, so that less has to leave the device.
                large = F.interpolate(large, size, mode="bicubic", antialias=True)
            return _levels(large)

        retiming: Retiming = "motion" if finish.interpolation == "motion" else "nearest"
        retiming = interpolated if between else retiming
        to, threads = Delivery.of(plan), min(torch.get_num_threads(), MOST_THREADS)
        enlarge = enlarged if upscaler else None
        return conform_frames(frames, plan.fps, to, 0, retiming, enlarge, threads)

    def _network(self, setting: str, name: str | None) -> Any:
        """The one that the plan names, which must still be the operator's choice."""
        if name is None:
            return None
        weights = getattr(self._settings, setting)
        if not weights or name_of(weights) != name:
            raise KinorayError(
                f"this job was planned with {name}, which is no longer `finishing.{setting}`; "
                "send it again",
                code="settings_changed",
                status=422,
            )
        if setting not in self._networks:
            try:
                self._networks[setting] = self._load(setting, Source.parse(weights))
            except Exception as error:
                fault = sort(error, "finisher", loading=True)
                kind = Outage if isinstance(fault, Outage) else NeedsOperator
                message = f"`finishing.{setting}` cannot be loaded: {error}"
                raise kind(message, code=getattr(fault, "code", None)) from error
        return self._networks[setting]

    def _load(self, setting: str, source: Source) -> Any:
        if setting == "upscaler":
            return Upscaler(self.loader.locate(source), self.loader.device)
        is_file = str(source).endswith((".pkl", ".pth", ".safetensors"))
        return rife.Rife.load(self.loader.locate(source if is_file else source / rife.FILE))


def _techniques(plan: Plan) -> tuple[str, ...]:
    if (finish := plan.finish) is None:
        return ()
    used = [f"interpolation_{finish.interpolation}"] if finish.interpolation else []
    size = plan.width, plan.height
    if cover(size, finish.width, finish.height) != size:
        used.append("scaling_network" if finish.upscaler else "scaling_lanczos")
    return tuple(used)


def _tensor(levels: np.ndarray, device: torch.device) -> Tensor:
    return torch.tensor(levels, device=device).permute(2, 0, 1)[None] / 255


def _levels(frame: Tensor) -> np.ndarray:
    require_finite(frame, "finished frames")
    levels = frame[0].mul(255).round_().clamp_(0, 255).byte()
    return levels.permute(1, 2, 0).contiguous().cpu().numpy()
