"""What a denoiser replica does with a call, alone or in a batch of stills."""

import asyncio
import json
import logging
import time
from functools import cached_property, partial

from kinoray.accel.lora import layers
from kinoray.engine.denoiser import DenoiserEngine, Still
from kinoray.errors import KinorayError, OutOfMemory
from kinoray.jobs.calls import Idle, Interrupted, may_share, patiently
from kinoray.models.progress import Step
from kinoray.serving.active_call import ActiveCall, Reporter
from kinoray.serving.adapted import AdaptedWorker
from kinoray.serving.batcher import Batcher, Waiting
from kinoray.serving.latents import pack
from kinoray.serving.worker import await_thread

FALLBACK = {"request_batching_fallback"}

log = logging.getLogger(__name__)


class DenoiserWorker(AdaptedWorker[DenoiserEngine]):
    @cached_property
    def batcher(self) -> Batcher:
        return Batcher()

    @cached_property
    def _described(self) -> set[str]:
        return set()

    async def _work(self, active: ActiveCall) -> None:
        await self._describe(active)
        with await self._hold(active, active.call.plan.lora):
            if active.call.plan.lora:  # Meanwhile the GPU goes on with the call before.
                await asyncio.to_thread(self.engine.check_loras, active.call.plan)
            await self._denoise(active)

    async def _describe(self, active: ActiveCall) -> None:
        """The ingress checks uploads against a model's layers, and knows only the catalog's."""
        spec = self.engine.spec(active.call.plan.model)
        if spec.has_own_weights and spec.name not in self._described:
            text = await asyncio.to_thread(lambda: json.dumps(self.engine.layers(spec.name)))
            await self._stored(active, self._blobs.put, layers.key_of(spec), text.encode())
            self._described.add(spec.name)

    async def _denoise(self, active: ActiveCall) -> None:
        call = active.call
        conditioning, pictures = await self._receive(active)
        checkpoint = next(iter(await self._read(active)), None)
        plan = call.part
        settings = self._settings
        reporter = Reporter(active, settings.runner, self._store, self._blobs, settings.provenance)

        def on_step(step: Step) -> None:
            if active.stopped:
                raise Interrupted("it was stopped")
            self._moved_at = time.monotonic()
            reporter.on_step(step)

        work = partial(self.engine.denoise, plan, conditioning, pictures, on_step, checkpoint)
        room = self.engine.room(plan) if may_share(call.lease) and not call.repeat else 1
        try:
            if room == 1:
                result = await self._compute(active, work)
            else:
                waiting = Waiting(active, Still(plan, conditioning, on_step), room, work)
                self.batcher.join(waiting)
                self._thread.submit(self._lead, waiting)
                result = await await_thread(active, waiting.outcome)
            await self._hand_over(active, result)
            if call.plan.windows:  # A window is kept as its segment, which comes soon after.
                return
            key = call.lease.key(call.index, "latents")
            packed = await asyncio.to_thread(pack, result.value)
            await self._stored(active, self._blobs.put, key, packed)
            await patiently(self._store.save_latents, call.lease, call.index, key)
        finally:
            reporter.close()

    def _lead(self, first: Waiting) -> None:
        """On the thread: run a still with those like it that are waiting, if there are any."""
        batch = self.batcher.take(first)
        if len(batch) > 1 and self._together(batch):
            return
        for each in batch:
            try:
                result = self._execute([each.active], each.alone)
            except (Interrupted, KinorayError) as error:
                each.settle(error.with_traceback(None))  # or tensors would wait for the collector
            except Exception as error:
                each.settle(error)
            else:
                each.settle(result if len(batch) == 1 else result.having(FALLBACK))

    def _together(self, batch: list[Waiting]) -> bool:
        """Settle every still, or else none."""
        calls, stills = [each.active for each in batch], [each.still for each in batch]
        try:
            outcomes = self._execute(calls, partial(self.engine.denoise_together, stills))
        except Exception as error:
            if isinstance(error, OutOfMemory):
                self.batcher.overflowed(batch)
            for active in calls:
                active.tell(Idle())
                log.warning(
                    "%s: runs alone, as a batch of %d stopped: %s",
                    *(active.call.lease.job_id, len(batch), str(error)),
                    exc_info=not isinstance(error, Interrupted | KinorayError),
                )
            return False
        for each, outcome in zip(batch, outcomes, strict=True):
            each.settle(outcome)
        return True
