"""One stage of one or more models in a process: what a replica and `kinoray generate` both run.

An engine loads a model's stage when a job first needs it, takes one call at a time, and hands back
values on the CPU with what the call cost. Calls block, so keep them off an event loop.
"""

import gc
import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import ClassVar, Generic, TypeVar

import torch
from PIL.Image import Image

from kinoray.accel.memory.fit import LOADING_BYTES
from kinoray.accel.memory.process import OnWait
from kinoray.accel.tensors import move
from kinoray.accel.trace import traced
from kinoray.engine.stages import Stage
from kinoray.errors import KinorayError, LoadError, LoadOutage, NeedsOperator, Outage, OutOfMemory
from kinoray.jobs.faults import sort
from kinoray.loading.loader import Loader
from kinoray.media.pictures import fit, open_picture
from kinoray.models.progress import Result, Usage
from kinoray.models.request import Plan
from kinoray.models.spec import ModelSpec

RETRY_LOAD_SECONDS = 30
"""How long a load failure answers for a model, so that a backlog does not reload it per job."""
RETRY_OUTAGE_SECONDS = 1
EXHAUSTED = torch.OutOfMemoryError, MemoryError

log = logging.getLogger(__name__)
OwnStage = TypeVar("OwnStage", bound=Stage)
Value = TypeVar("Value")


class Engine(Generic[OwnStage]):
    role: ClassVar[str]
    ranks = 1
    """The processes that work on each call."""

    def __init__(self, specs: Iterable[ModelSpec], loader: Loader | None = None) -> None:
        self.loader = loader or Loader.detect()
        self._specs = {spec.name: spec for spec in specs}
        self._stages: dict[str, OwnStage] = {}
        self._failures: dict[str, tuple[float, Callable[[], LoadError]]] = {}
        self._lock = threading.RLock()
        self.on_wait: OnWait | None = None
        self.job_id: str | None = None
        """Whose call is running, to name its trace."""
        self._ready: set[str] = set()
        self._whole_gpu: set[tuple[str, int, int, int, int]] = set()
        """Models and shapes that ran out of memory beside others, and so get a whole GPU."""

    def spec(self, model: str) -> ModelSpec:
        return self._specs[model]

    def is_loaded(self, model: str) -> bool:
        return model in self._stages

    def is_ready(self, model: str) -> bool:
        return model in self._ready

    def make_ready(self, model: str) -> None:
        """What a replica does before the model's first job. It may raise `LoadError`."""
        with self._lock:
            if not self.is_ready(model):
                self._warm(self.load(model))
                self._ready.add(model)

    def _warm(self, stage: OwnStage) -> None:
        """Only the denoiser has anything to compile."""

    def load(self, model: str) -> OwnStage:
        """The model's stage, or a `LoadError` that leaves the engine's other models serving."""
        with self._lock:
            if model in self._stages:
                return self._stages[model]
            if model not in self._failures or time.monotonic() >= self._failures[model][0]:
                spec = self._specs[model]
                family = stages_of(spec.family)
                try:
                    self._stages[model] = self._build(getattr(family, self.role.upper()), spec)
                    return self._stages[model]
                except Exception as error:
                    if not isinstance(error, KinorayError):
                        traceback.print_exc()
                    self._note_failure(model, error)
                self._release()
            raise self._failures[model][1]()

    def _note_failure(self, model: str, error: Exception) -> None:
        reason = f"{model} cannot load its {self.role}: {error}"
        fault = sort(error, self.role, loading=True)
        passing = isinstance(fault, Outage)
        code = fault.code if isinstance(fault, Outage | NeedsOperator) else None
        until = time.monotonic() + (RETRY_OUTAGE_SECONDS if passing else RETRY_LOAD_SECONDS)
        kind = LoadOutage if passing else LoadError
        self._failures[model] = until, partial(kind, reason, code=code)

    def _build(self, cls: type[OwnStage], spec: ModelSpec) -> OwnStage:
        loader, memory = self.loader.for_stage(spec, self.role)
        with memory.on_gpu(LOADING_BYTES):
            stage = cls(spec, loader)
            self._check(stage)
        stage.techniques |= memory.techniques
        return stage

    def _check(self, stage: OwnStage) -> None:
        """Refuse a model whose own adapters do not fit it."""

    def _expect(self, stage: OwnStage, plan: Plan, count: int) -> int:
        return stage.expect(plan)

    def _call(self, plan: Plan, work: Callable[[OwnStage], Value], count: int = 1) -> Result[Value]:
        shape = plan.model, plan.width, plan.height, plan.num_frames, count
        with self._lock:
            asked = time.perf_counter()
            stage = self.load(plan.model)
            memory = stage.memory
            while True:
                working = self._expect(stage, plan, count)
                if memory.gpu and shape in self._whole_gpu:
                    working = memory.gpu.size
                # Leave the handler before releasing: its traceback keeps the tensors alive.
                with suppress(*EXHAUSTED), memory.on_gpu(working, self.on_wait):
                    return self._measure(stage, work, asked)
                self._release()
                if shape in self._whole_gpu or not memory.is_crowded():
                    break
                self._whole_gpu.add(shape)
        raise OutOfMemory(
            f"the {self.role} ran out of memory at {plan.width}x{plan.height}, {plan.num_frames} "
            "frames; ask for less, or have the operator set `speed.offload`, `speed.fp8`, "
            "`speed.vae_tiling` or a larger GPU"
        )

    def _measure(
        self, stage: OwnStage, work: Callable[[OwnStage], Value], asked: float
    ) -> Result[Value]:
        device = self.loader.device
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        spec = stage.spec
        tracing = traced(self.job_id or spec.name, self.role) if spec.speed.trace else nullcontext()
        with torch.no_grad(), tracing as trace:
            started = time.perf_counter()
            value = move(work(stage), "cpu")
            ended = time.perf_counter()
        usage = Usage(
            seconds=ended - started,
            load_seconds=started - asked,
            peak_memory_mb=torch.cuda.max_memory_allocated(device) / 2**20 if on_gpu else 0,
            on_gpu=on_gpu,
            techniques=tuple(sorted(stage.techniques)),
            revision=self.loader.revision(spec.weights),
            trace=trace,
        )
        return Result(value, usage)

    def _release(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()


def stages_of(family: str) -> ModuleType:
    """The first call takes seconds, since it imports diffusers' and transformers' networks."""
    return import_module(f"kinoray.families.{family}.stages")


def fitted(plan: Plan, pictures: Sequence[bytes]) -> list[Image]:
    return [fit(open_picture(data), plan.width, plan.height) for data in pictures]
