"""What every replica does to its own process first."""

import gc
import logging

import ray

from deployments.listener import LOOPBACK
from deployments.ray_private import bind_replica_to

COLLECT_AFTER = 10_000
"""New objects. At Python's 700, full collections take a second of a stage's start, and hold up the
ingress for 50 ms at a time."""


def prepare_process() -> None:
    gc.set_threshold(COLLECT_AFTER)

    # Serve's handlers add the replica's name, and write the files that Ray collects.
    ours, serves = logging.getLogger("kinoray"), logging.getLogger("ray.serve")
    ours.handlers, ours.propagate = serves.handlers, False
    ours.setLevel(serves.level)

    if (address := ray.util.get_node_ip_address()) in LOOPBACK:
        bind_replica_to(address)  # A Ray that keeps to loopback should do so here too.
