"""The denoiser stage in a process: one output, or several stills in one pass."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor

from kinoray.accel.attention import check, kernels
from kinoray.accel.cache import Cache
from kinoray.accel.graphs import Graphs
from kinoray.accel.lora.layers import Layers
from kinoray.accel.lossy import Approximations
from kinoray.accel.tensors import move, require_finite
from kinoray.engine.base import Engine, Value
from kinoray.engine.sampling import Abandoned, BatchSampler, Sampler
from kinoray.engine.stages import Denoiser, StillDenoiser
from kinoray.errors import KinorayError, LoadError, NotFinite, OutOfMemory
from kinoray.loading.loader import Loader
from kinoray.models import stills
from kinoray.models.loras import LoraFolder, Uploads
from kinoray.models.progress import OnStep, Result
from kinoray.models.request import Plan
from kinoray.models.spec import ModelSpec
from kinoray.models.speed import Speed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Still:
    """One output among those that share a pass."""

    plan: Plan
    conditioning: Any
    on_step: OnStep | None = None


class DenoiserEngine(Engine[Denoiser]):
    role = "denoiser"

    def __init__(
        self, specs: Iterable[ModelSpec], loras: LoraFolder, loader: Loader | None = None
    ) -> None:
        super().__init__(specs, loader)
        self._loras = loras
        self._kernels: dict[str, kernels.Kernels] = {}

    def read_uploads_from(self, uploads: Uploads) -> None:
        self._loras = self._loras.beside(uploads)

    def check_loras(self, plan: Plan) -> None:
        """Hash its new files, which the call then need not. Any thread may ask."""
        self._loras.with_paths(plan.lora)

    def layers(self, model: str) -> list[Layers]:
        """Of a model that is loaded. Any thread may ask."""
        return self._stages[model].adapters.layers()

    def room(self, plan: Plan) -> int:
        """How many such outputs `denoise_together` should be given at most."""
        return stills.room(self._specs[plan.model], plan)

    def _expect(self, stage: Denoiser, plan: Plan, count: int) -> int:
        stage.adapters.choose(self._loras.with_paths(plan.lora))
        working = (
            stage.expect(plan, count) if isinstance(stage, StillDenoiser) else stage.expect(plan)
        )
        return working + stage.adapters.expect(working)

    def _check(self, stage: Denoiser) -> None:
        for warning in stage.adapters.own_warnings:
            log.warning("%s: %s", stage.spec.name, warning)
        speed, size = stage.spec.speed, _head_size(stage)
        self._kernels[stage.spec.name] = chosen = check.choose(
            speed, size, stage.device, stage.dtype, stage.pads_prompt
        )
        names = (each or "torch" for each in (chosen.dense, chosen.eight_bit, chosen.sparse))
        log.info("%s: attention kernels: dense %s, 8-bit %s, sparse %s", stage.spec.name, *names)
        if chosen.padded:
            log.info("%s: attention to the padded prompt: %s", stage.spec.name, chosen.padded)

    def _measure(
        self, stage: Denoiser, work: Callable[[Denoiser], Value], asked: float
    ) -> Result[Value]:
        def adapted(stage: Denoiser) -> Value:
            with stage.adapters.applied(), kernels.using(self._kernels[stage.spec.name]):
                return work(stage)

        return super()._measure(stage, adapted, asked).having(warnings=stage.adapters.warnings)

    def _warm(self, stage: Denoiser) -> None:
        speed = stage.spec.speed
        # Two steps of `fast` are one of each kind. Those of `turbo` are both in 8 bits.
        presets = ("fast",) if "fast" in speed.allowed else speed.allowed
        for shape, preset in product(stage.spec.warm, presets):
            plan = shape.model_copy(update={"preset": None if preset == speed.preset else preset})
            size = f"{plan.width}x{plan.height}, {plan.num_frames} frames"
            try:
                seconds = self.denoise(plan, *stage.blank(plan)).usage.seconds
                if self.room(plan) > 1:  # A second size of batch compiles for every size.
                    with suppress(OutOfMemory):  # Jobs find that out too, and run alone.
                        self.denoise_together([Still(plan, stage.blank(plan)[0])] * 2)
            except KinorayError as error:
                raise LoadError(f"{plan.model} cannot warm up at {size}: {error}") from None
            log.info("%s: warmed up at %s, in %.1f s", plan.model, size, seconds)

    def denoise(
        self,
        plan: Plan,
        conditioning: Any,
        picture_latents: Any = None,
        on_step: OnStep | None = None,
        resume: bytes | None = None,
        cache: Cache | None = None,
        noise: Sequence[Tensor] = (),
    ) -> Result[Any]:
        """The latents of one output: pass `plan.output(index)`. `cache` replaces the model's.

        The tensors of `noise` stand in for the first draws from the seed.
        """
        lossy = self._lossy(plan)

        def work(stage: Denoiser) -> tuple[Any, set[str], float]:
            device = self.loader.device
            # Made here, so that a second try after running out of memory starts anew.
            skipping = cache or Cache(lossy.step_cache, lossy.block_cache, lossy.forecast_cache)
            approximations = Approximations(lossy, stage.fp8_switch, lossy.is_few(plan))
            given = move((conditioning, picture_latents), device)
            with closing(Graphs(None if cache else stage.recorder(plan, 1))) as graphs:
                sampler = Sampler(
                    plan, device, on_step, resume, skipping, approximations, graphs, noise
                )
                latents = stage.denoise(plan, given[0], given[1], sampler)
            sampler.require_noise_used()
            require_finite(latents, "latents")
            used = skipping.techniques | approximations.techniques | graphs.techniques
            return latents, used, skipping.steps_skipped

        result = self._call(plan, work)
        latents, used, skipped = result.value
        return Result(latents, result.usage).having(used, steps_skipped=skipped)

    def denoise_together(self, batch: Sequence[Still]) -> list[Result[Any] | Exception]:
        """For stills of one `likeness`, each one's latents or what stopped it alone.

        They divide the call's seconds evenly. An error of the whole batch is raised.
        """
        plans, device = [still.plan for still in batch], self.loader.device
        plan, outputs = plans[0], [(still.plan, still.on_step) for still in batch]

        def work(stage: Denoiser) -> tuple[Any, set[str], dict[int, Exception]]:
            assert isinstance(stage, StillDenoiser), f"{plan.model} makes one output at a time"
            lossy = self._lossy(plan)
            approximations = Approximations(lossy, stage.fp8_switch, lossy.is_few(plan))
            given, latents = move([still.conditioning for still in batch], device), None
            with closing(Graphs(stage.recorder(plan, len(batch)))) as graphs, suppress(Abandoned):
                sampler = BatchSampler(outputs, device, approximations, graphs)
                latents = stage.denoise_together(plans, given, sampler)
            return latents, approximations.techniques | graphs.techniques, sampler.stopped

        result = self._call(plan, work, len(batch))
        latents, used, stopped = result.value
        used |= {"request_batching"} if len(batch) > 1 else set()
        share = result.having(used, seconds=result.usage.seconds / len(batch)).usage

        def outcome(row: int) -> Result[Any] | Exception:
            own = latents[row, None].clone()  # A view would be stored with every other row.
            try:
                require_finite(own, "latents")
            except NotFinite as error:
                return error
            return Result(own, share)

        return [stopped.get(row) or outcome(row) for row in range(len(batch))]

    def _lossy(self, plan: Plan) -> Speed:
        speed = self._specs[plan.model].speed
        # A job may have been planned under other settings, and this model is not wired for it.
        speed.preset_for(plan.preset, None, [])
        return speed.of(plan)


def _head_size(stage: Denoiser) -> int:
    """A transformer that is not diffusers' own may not say. Its kernels are checked at 128."""
    held = stage.memory.networks
    configs = (getattr(each, "config", None) for each in held if held[each].layout.blocks)
    return getattr(next(configs, None), "attention_head_dim", 128)
