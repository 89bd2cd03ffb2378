"""What the stages' replicas have in common."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any

import ray

from deployments.process import prepare_process
from deployments.reports import gpu_index, identity
from kinoray.config.settings import Settings, home
from kinoray.errors import LoadError, SettingsError
from kinoray.jobs.calls import Event, Interrupted, StageCall
from kinoray.jobs.teams.replicas import Beacon
from kinoray.loading.bars import use_plain_bars
from kinoray.serving.placement import Pool

if TYPE_CHECKING:
    from kinoray.serving.worker import Worker


class ObjectStore:
    """Values stay in Ray's object store. Only their references pass through the ingress."""

    def send(self, value: Any) -> ray.ObjectRef:
        from kinoray.accel.tensors import as_buffers  # It imports torch.

        return ray.put(as_buffers(value))

    def receive(self, reference: ray.ObjectRef) -> Any:
        try:
            return ray.get(reference)
        except ray.exceptions.ObjectLostError:
            raise Interrupted("an earlier stage's result was lost with its replica") from None


class StageReplica:
    """Torch is imported only here, inside the replica, and used only on the worker's thread."""

    async def __init__(self, pool: Pool, settings: Settings) -> None:  # type: ignore[misc]
        prepare_process()
        self.pool, self.settings = pool, settings
        self.report = identity(pool.stage, pool.name)
        self.transport = ObjectStore()
        self.thread = ThreadPoolExecutor(1, thread_name_prefix=pool.stage)
        start = asyncio.get_running_loop().run_in_executor(self.thread, self._start)
        limit = settings.cluster.start_seconds
        if pool.ranks > 1 and not pool.on_one_node:  # Its other ranks wait for their nodes.
            limit += settings.cluster.placement_seconds
        if not (await asyncio.wait([start], timeout=limit))[0]:
            raise SettingsError(f"it did not start within {limit:g} s (`cluster.start_seconds`)")
        self.worker = start.result()
        if pool.stage != "finisher" and len({spec.family for spec in pool.specs}) == 1:
            from kinoray.engine.base import stages_of

            # Serve takes most of a second to bring the first call, which would begin with this.
            self.thread.submit(stages_of, pool.specs[0].family)
        # A replica that is always there, or has shapes to warm, loads before any job asks.
        warms = pool.stage == "denoiser" and pool.specs[0].warm
        for model in pool.models if pool.settings.min_replicas or warms else ():
            self.thread.submit(self._preload, model)

    def make_worker(self) -> "Worker[Any]":
        raise NotImplementedError

    async def __call__(self, call: StageCall) -> AsyncGenerator[Event, None]:
        async with aclosing(self.worker.answer(call)) as answer:
            async for event in answer:
                yield event

    async def check_health(self) -> None:
        self.worker.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "worker"):
            await self.worker.close()
            await asyncio.to_thread(self.beacon.close)

    def _start(self) -> "Worker[Any]":
        threads = prepare_torch(self.pool)
        worker = self.make_worker()
        logging.getLogger("kinoray").info(
            "ready on %s with %d threads", worker.engine.loader.device, threads
        )
        from kinoray.serving.reports import describing

        models = [spec.name for spec in self.pool.specs]
        describe = describing(self.report, worker.engine, models, worker, gpu_index())
        self.beacon = Beacon(worker.db, describe)
        return worker

    def _preload(self, model: str) -> None:
        self.worker.doing = "loading", ()
        try:
            with suppress(LoadError):  # The model's jobs fail with the reason.
                self.worker.engine.make_ready(model)
        finally:
            self.worker.doing = "idle", ()


def prepare_torch(pool: Pool) -> int:
    """Import torch on the thread that will use it. Returns how many threads it computes with."""
    # Ray sets OMP_NUM_THREADS to 1 for a share below two CPUs, and shows every GPU to a
    # replica that asked for none.
    threads = pool.settings.threads or int(pool.settings.cpus) or max(_cores() // pool.ranks, 1)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if not pool.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.nice(10)  # so that the ingress still answers while this takes every core
    # cuDNN builds its kernels as it needs them. CUDA reads this once, and defaults to `HOME`.
    kernels = os.environ.get("TORCHINDUCTOR_CACHE_DIR", home() / "kernels")
    os.environ.setdefault("CUDA_CACHE_PATH", f"{kernels}/cuda")
    use_plain_bars()
    import torch

    from kinoray.loading.loader import require_gpu

    if pool.gpus:
        require_gpu()
    torch.set_num_threads(threads)
    return torch.get_num_threads()


def _cores() -> int:
    """As Ray counts them, which respects a container's limit. A head may declare none."""
    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    return max(int(node["Resources"].get("CPU", 1)), 1)
