"""The API, and a runner that takes stored jobs through the stages."""

import asyncio
import sys
from collections.abc import Sequence

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.cluster import Cluster
from deployments.listener import Listener
from deployments.process import COLLECT_AFTER as COLLECT_AFTER
from deployments.process import prepare_process
from deployments.reports import identity
from kinoray.config.settings import Settings
from kinoray.jobs.teams.replicas import Beacon
from kinoray.serving.ingress import IngressService
from kinoray.serving.placement import Node, Pool

SWITCH_SECONDS = 0.0005
"""A thread's wait for a busy interpreter after each database call. Python's own is 5 ms."""


@serve.deployment
@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        pools: Sequence[Pool],
        planned: Sequence[Node],
        handles: dict[str, DeploymentHandle],
    ) -> None:
        prepare_process()
        sys.setswitchinterval(SWITCH_SECONDS)
        self._service = service = IngressService(settings)
        cluster = Cluster(settings, pools, planned, handles, service.store)
        # First, so that a replica which cannot have the port claims no job.
        self._listener = await Listener.unless_proxied(service.app)
        service.app.state.proxied = self._listener is None
        service.start(cluster, cluster.scale, cluster.observe)
        cluster.on_change = wake_runner = service.hooks.wake

        def wake() -> None:
            wake_runner()
            cluster.wake()

        service.hooks.wake, service.hooks.problems = wake, cluster.problems
        report = identity("ingress", "ingress")
        self._beacon = Beacon(
            service.store.db, lambda: report.model_copy(update={"view": cluster.view()})
        )

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._service.app

    async def __del__(self) -> None:
        if hasattr(self, "_beacon"):
            await asyncio.to_thread(self._beacon.close)
        if hasattr(self, "_listener"):
            await self._service.stop()
            if self._listener:
                await self._listener.close()
