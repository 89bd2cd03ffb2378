"""What a stage's replica does with a call: fetch its inputs, take a turn, store what it made.

One thread does all the computing, for one call or one batch of stills at a time. Everything else
(the database, storage, serialising) happens around it, so the next call's inputs are ready when the
last call ends.
"""

import asyncio
import io
import logging
import os
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch

from kinoray.errand import Errand, Reporter
from kinoray.errors import KinorayError, OutOfMemory
from kinoray.hosts import DenoiserHost, EncoderHost, Host, Still, VaeHost
from kinoray.jobs.calls import (
    Busy,
    Call,
    Done,
    Event,
    Failed,
    Fault,
    Idle,
    Interrupted,
    may_share,
    patiently,
)
from kinoray.jobs.record import Lease, LeaseLost
from kinoray.jobs.store import JobStore
from kinoray.line import Line, Waiting
from kinoray.progress import Result, Step, Usage
from kinoray.scratch import scratch_folder
from kinoray.settings import Settings
from kinoray.storage import BlobStore

LEASE_POLL_SECONDS = 0.25
KEEP_POLL_SECONDS = 2
TELL_SECONDS = 1
"""Time enough for an event to reach the runner before this process dies."""
LATENTS_VERSION = 1
NO_USAGE = Usage(0, 0, 0, False, (), None)

log = logging.getLogger(__name__)
Hosting = TypeVar("Hosting", bound=Host[Any])
Value = TypeVar("Value")


class Courier(Protocol):
    """Carries values from one stage to the next without the runner holding them."""

    def send(self, value: Any) -> Any: ...

    def receive(self, parcel: Any) -> Any:
        """Raises `Interrupted` if the value was lost with the replica that made it."""


class Worker(Generic[Hosting]):
    def __init__(
        self, host: Hosting, settings: Settings, courier: Courier, thread: ThreadPoolExecutor
    ) -> None:
        self.host = host
        self._settings = settings
        self._courier = courier
        self._thread = thread
        self._store = JobStore(settings.database_url, settings.jobs)
        self._blobs = BlobStore.open(settings.storage_url)
        self.errands: dict[Errand, asyncio.Task[None]] = {}
        self._kept: dict[asyncio.Task[None], Any] = {}
        self._moved_at: float | None = None
        """When the thread last began a call or finished a step. `None` while idle or loading."""

    async def answer(self, call: Call) -> AsyncGenerator[Event, None]:
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        errand = Errand(call, lambda event: loop.call_soon_threadsafe(events.put_nowait, event))
        task = self.errands[errand] = asyncio.create_task(self._run(errand))
        task.add_done_callback(lambda _: self.errands.pop(errand))
        task.add_done_callback(lambda _: errand.tell(None))
        watch = asyncio.create_task(self._watch(errand, task))
        try:
            while event := await events.get():
                yield event
        finally:
            watch.cancel()
            _stop(errand, task)

    def check_health(self) -> None:
        """A hung kernel leaves the event loop answering, so Serve would never notice by itself."""
        limit = self._settings.runner.stall_seconds
        if (moved_at := self._moved_at) and time.monotonic() - moved_at > limit:
            raise TimeoutError(f"no progress for {limit:g} s (`runner.stall_seconds`)")

    async def close(self) -> None:
        """Wait until stopped calls have let go of the thread and of their scratch files."""
        await asyncio.gather(*self.errands.values(), return_exceptions=True)
        for task in self._kept:
            task.cancel()
        self._store.close()

    async def _work(self, errand: Errand) -> None:
        raise NotImplementedError

    async def _run(self, errand: Errand) -> None:
        call = errand.call
        try:
            # Loading comes first: it imports the classes that other stages' values are made of.
            if not self.host.is_ready(call.plan.model):
                load = partial(self.host.make_ready, call.plan.model)
                await self._compute(errand, load, loading=True)
            if call.action == "load":
                errand.tell(Done(None, NO_USAGE))
            else:
                await self._work(errand)
        except (LeaseLost, asyncio.CancelledError):
            errand.tell(Failed(Interrupted(f"the {call.stage} stopped work on it")))
        except KinorayError as error:  # A subclass may live in a module that imports torch.
            errand.tell(Failed(KinorayError(error.message, code=error.code, status=error.status)))
        except Interrupted as error:
            errand.tell(Failed(Interrupted(str(error))))
        except Exception as error:
            errand.tell(Failed(_fault(call, error)))

    async def _watch(self, errand: Errand, task: asyncio.Task[None]) -> None:
        """Stop once the lease is gone, even if the runner that held it can no longer say so."""
        try:
            while True:
                await asyncio.sleep(LEASE_POLL_SECONDS)
                await patiently(self._store.require, errand.call.lease)
        except LeaseLost:
            _stop(errand, task)

    async def _compute(
        self, errand: Errand, work: Callable[[], Value], loading: bool = False
    ) -> Value:
        return await _await_thread(errand, self._thread.submit(self._turn, [errand], work, loading))

    def _turn(
        self, errands: Sequence[Errand], work: Callable[[], Value], loading: bool = False
    ) -> Value:
        """On the thread, the work of one call or of several that share a pass."""
        call, device = errands[0].call, self.host.runtime.device
        job_ids = [each.call.lease.job_id for each in errands]

        def tell(event: Event) -> None:
            for errand in errands:
                errand.tell(event)

        def on_wait() -> None:
            if all(errand.stopped for errand in errands):
                raise Interrupted("it was stopped while it waited for the card")
            if not loading:
                self._moved_at = time.monotonic()

        if all(errand.stopped for errand in errands):
            raise Interrupted("it was stopped before its turn")
        tell(Busy(loading, device.type == "cuda", len(errands)))
        if call.repeat:
            time.sleep(TELL_SECONDS)  # so that a job which kills at once is still found out
        started = time.monotonic()
        self._moved_at = None if loading else started
        self.host.on_wait, self.host.job_id = on_wait, call.lease.job_id
        try:
            value = work()
        except Interrupted:
            raise
        except Exception as error:
            if not _works(device):
                fault = _fault(call, error)
                tell(Failed(fault if len(errands) == 1 else Interrupted(f"in a batch, {fault}")))
                log.error("%s: the GPU context is broken; leaving", ", ".join(job_ids))
                time.sleep(TELL_SECONDS)
                os._exit(1)  # Only a new process gets a new context, and Serve starts one.
            raise
        finally:
            self._moved_at = None
        tell(Idle())
        did = "load" if loading else call.action
        seconds = (time.monotonic() - started) / len(errands)
        shared = f", its share of a batch of {len(errands)}" if len(errands) > 1 else ""
        for job_id in job_ids:
            log.info("%s: %s %s took %.2f s%s", job_id, call.stage, did, seconds, shared)
        return value

    async def _read(self, errand: Errand) -> list[bytes]:
        return [await patiently(self._blobs.get, key) for key in errand.call.keys]

    async def _receive(self, errand: Errand) -> list[Any]:
        return [
            None if parcel is None else await asyncio.to_thread(self._courier.receive, parcel)
            for parcel in errand.call.values
        ]

    async def _hand_over(self, errand: Errand, result: Result[Any]) -> None:
        parcel = await asyncio.to_thread(self._courier.send, result.value)
        # On several nodes, the reference that the runner gets in a streamed event does not always
        # keep the value alive. So ours stays for as long as the attempt does.
        task = asyncio.create_task(self._outlast(errand.call.lease))
        self._kept[task] = parcel
        task.add_done_callback(self._kept.pop)
        errand.tell(Done(parcel, result.usage))

    async def _outlast(self, lease: Lease) -> None:
        with suppress(LeaseLost):
            while True:
                await asyncio.sleep(KEEP_POLL_SECONDS)
                await patiently(self._store.require, lease)

    async def _encode(self, errand: Errand, encode: Callable[..., Result[Any]]) -> None:
        work = partial(encode, errand.call.plan, await self._read(errand))
        await self._hand_over(errand, await self._compute(errand, work))


class EncoderWorker(Worker[EncoderHost]):
    async def _work(self, errand: Errand) -> None:
        await self._encode(errand, self.host.encode)


class DenoiserWorker(Worker[DenoiserHost]):
    def __init__(
        self, host: DenoiserHost, settings: Settings, courier: Courier, thread: ThreadPoolExecutor
    ) -> None:
        super().__init__(host, settings, courier, thread)
        self.line = Line()

    async def _work(self, errand: Errand) -> None:
        call = errand.call
        conditioning, pictures = await self._receive(errand)
        checkpoint = next(iter(await self._read(errand)), None)
        plan = call.plan.output(call.index)
        reporter = Reporter(errand, self._settings.runner, self._store, self._blobs)

        def on_step(step: Step) -> None:
            if errand.stopped:
                raise Interrupted("it was stopped")
            self._moved_at = time.monotonic()
            reporter.on_step(step)

        work = partial(self.host.denoise, plan, conditioning, pictures, on_step, checkpoint)
        room = self.host.room(plan) if may_share(call.lease) and not call.repeat else 1
        try:
            if room == 1:
                result = await self._compute(errand, work)
            else:
                waiting = Waiting(errand, Still(plan, conditioning, on_step), room, work)
                self.line.join(waiting)
                self._thread.submit(self._lead, waiting)
                result = await _await_thread(errand, waiting.outcome)
            await self._hand_over(errand, result)
            key = call.lease.key(call.index, "latents")
            await patiently(self._blobs.put, key, await asyncio.to_thread(_pack, result.value))
            await patiently(self._store.save_latents, call.lease, call.index, key)
        finally:
            reporter.close()

    def _lead(self, first: Waiting) -> None:
        """On the thread: run a still with those like it that are waiting, if there are any."""
        batch = self.line.take(first)
        if len(batch) > 1 and self._together(batch):
            return
        for each in batch:
            try:
                result = self._turn([each.errand], each.alone)
            except (Interrupted, KinorayError) as error:
                each.settle(error.with_traceback(None))  # or tensors would wait for the collector
            except Exception as error:
                each.settle(error)
            else:
                each.settle(result if len(batch) == 1 else _after_fallback(result))

    def _together(self, batch: list[Waiting]) -> bool:
        """Settle every still, or else none."""
        errands = [each.errand for each in batch]
        try:
            outcomes = self._turn(
                errands, partial(self.host.denoise_together, [each.still for each in batch])
            )
        except Exception as error:
            if isinstance(error, OutOfMemory):
                self.line.overflowed(batch)
            for errand in errands:
                errand.tell(Idle())
                log.warning(
                    "%s: runs alone, as a batch of %d stopped: %s",
                    *(errand.call.lease.job_id, len(batch), str(error)),
                    exc_info=not isinstance(error, Interrupted | KinorayError),
                )
            return False
        for each, outcome in zip(batch, outcomes, strict=True):
            each.settle(outcome)
        return True


class VaeWorker(Worker[VaeHost]):
    async def _work(self, errand: Errand) -> None:
        call = errand.call
        if call.action == "encode":
            return await self._encode(errand, self.host.encode)
        if call.values:
            [latents] = await self._receive(errand)
        else:
            latents = await asyncio.to_thread(_unpack, *await self._read(errand))
        with scratch_folder() as folder:
            work = partial(self.host.decode, call.plan.output(call.index), latents, folder)
            result = await self._compute(errand, work)
            keys = {
                name: call.lease.key(call.index, path.name) for name, path in result.value.items()
            }
            await asyncio.gather(
                *(
                    patiently(self._blobs.put, keys[name], path)
                    for name, path in result.value.items()
                )
            )
        await patiently(self._store.save_files, call.lease, call.index, keys)
        errand.tell(Done(None, result.usage))
        return None


async def _await_thread(errand: Errand, outcome: Future[Value]) -> Value:
    errand.computing = True
    try:
        value = await asyncio.wrap_future(outcome)
    finally:
        errand.computing = False
        del outcome  # Its error's traceback holds this frame, and a cycle would keep the tensors.
    if errand.stopped:
        raise Interrupted("it was stopped")
    return value


def _after_fallback(result: Result[Any]) -> Result[Any]:
    techniques = tuple(sorted({*result.usage.techniques, "request_batching_fallback"}))
    return Result(result.value, replace(result.usage, techniques=techniques))


def _stop(errand: Errand, task: asyncio.Task[None]) -> None:
    """The thread cannot be interrupted, so a call that is in its hands is only told."""
    errand.stopped = True
    if not errand.computing:
        task.cancel()


def _fault(call: Call, error: Exception) -> Fault:
    log.error("%s: the %s failed", call.lease.job_id, call.stage, exc_info=error)
    return Fault(f"the {call.stage} raised {type(error).__name__}: {error}")


def _works(device: torch.device) -> bool:
    """After an illegal access or a failed device assertion, every CUDA call raises."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            return False
    return True


def _pack(latents: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save({"version": LATENTS_VERSION, "latents": latents}, buffer)
    return buffer.getvalue()


def _unpack(data: bytes) -> Any:
    stored = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    if stored["version"] != LATENTS_VERSION:
        raise KinorayError(
            f"the stored latents have format {stored['version']}, from a newer Kinoray"
        )
    return stored["latents"]
