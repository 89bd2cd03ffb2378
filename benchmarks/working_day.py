"""What a working day costs: few-step clips, changing LoRAs, new sizes and cold starts.

    python -m benchmarks.working_day
    python -m benchmarks.working_day clips sizes

Name some parts to run only those. Rows are printed as they come. See docs/performance.md.
"""

import json
import os
import re
import shutil
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Annotated, Any

import psutil
import torch
import typer
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch._dynamo.utils import counters

from benchmarks import service
from benchmarks.adapters import write_lora
from benchmarks.contenders import now, release, time_ours
from benchmarks.fit import Pairs, named
from benchmarks.speed import EXACT, plan_for
from kinoray.accel.compile import KERNELS, kernel_folder
from kinoray.accel.memory.fit import GIB
from kinoray.config.catalog import TINY_PREFIX, Catalog
from kinoray.config.settings import Settings, home
from kinoray.engine.local import LocalPipeline
from kinoray.loading.checkpoint import Checkpoint
from kinoray.loading.loader import Loader
from kinoray.loading.selection import INDEX
from kinoray.twins.seeded import SEEDED
from tests.support.graph import Graph

WAN, DISTILLED = "wan-2.2-t2v-a14b", "ltx-2-distilled"
FOUR_STEPS = {"num_inference_steps": 4, "guidance_scale": 1, "guidance_scale_2": 1}
ONE_STEP = {"num_inference_steps": 1}
"""For what a job adds once, whatever its length."""
READERS, BUFFER_BYTES, SHARD_BYTES = 8, 2**26, 2**30
Rows = Iterator[tuple[str, str, str]]
"""What was measured, the figure, and the target."""


@dataclass(frozen=True)
class Day:
    tiny: bool
    repeats: int
    speed: dict[str, Any]
    folder: Path

    def name(self, model: str) -> str:
        return TINY_PREFIX + model if self.tiny else model

    def settings(self, model: str, speed: dict[str, Any], **entry: Any) -> dict[str, Any]:
        entry |= {"twin": None if self.tiny else "full", "speed": EXACT | speed | self.speed}
        return {"models": {self.name(model): entry}, "lora_dir": str(self.folder)}

    @cached_property
    def wan(self) -> "Replica":
        return Replica(self, WAN, presets=["turbo"])

    def clip(self, width: int = 832, height: int = 480) -> dict[str, Any]:
        shrink = 8 if self.tiny else 1
        return FOUR_STEPS | {"width": width // shrink, "height": height // shrink}


class Replica:
    """The three stages of one model, loaded in this process."""

    def __init__(self, day: Day, model: str, **speed: Any) -> None:
        self._repeats = day.repeats
        self.catalog = Catalog(Settings.model_validate(day.settings(model, speed)))
        self.pipeline = stages = LocalPipeline(self.catalog)
        stages.encoder.load(day.name(model))
        stages.vae.load(day.name(model))
        self.denoiser = stages.denoiser.load(day.name(model))

    def job(self, **fields: Any) -> float:
        """Seconds from the prompt to the file. Planning counts, since it hashes a new LoRA."""
        started = now()
        time_ours(self.pipeline, *plan_for(self.catalog, fields, None))
        return now() - started

    def jobs(self, **fields: Any) -> tuple[float, list[float]]:
        """The first, and the warm ones after it."""
        return self.job(**fields), [self.job(**fields) for _ in range(self._repeats)]


def spread(times: list[float]) -> str:
    return f"{statistics.median(times):.2f} s ({min(times):.2f}-{max(times):.2f})"


def beyond(seconds: float, warm: list[float]) -> str:
    return f"{seconds - statistics.median(warm):+.2f} s"


def clips(day: Day) -> Rows:
    for width, height, target in (832, 480, 7), (1280, 720, 24):
        fields = day.clip(width, height) | {"preset": "turbo"}
        day.wan.job(**fields | {"num_inference_steps": 2})  # Dense, then sparse.
        warm = [day.wan.job(**fields) for _ in range(day.repeats)]
        yield f"A warm {width}x{height} clip with `turbo`", spread(warm), f"{target} s"


def loras(day: Day) -> Rows:
    replica = day.wan
    first, other = (write_lora(replica.denoiser, day.folder, name, 32) for name in ("a", "b"))
    replica.job(**day.clip() | {"num_inference_steps": 2})
    warm = [replica.job(**day.clip()) for _ in range(day.repeats)]
    host = psutil.Process().memory_info().rss
    yield "A warm 832x480 clip with `exact`", spread(warm), ""
    for what, lora, target in (
        ("the replica's first LoRA", first, "+1 s"),
        ("another LoRA than the last", other, "+0.5 s"),
        ("a LoRA that the replica has had before", first, "+0.5 s"),
        ("none after a LoRA", [], "+0.5 s"),
    ):
        seconds = replica.job(**day.clip(), lora=lora)
        yield f"A job with {what}", beyond(seconds, warm), target
        if lora:
            held = psutil.Process().memory_info().rss - host
    yield "Host memory that LoRAs take", f"{held / GIB:.2f} GiB", "2 GiB"


def sizes(day: Day) -> Rows:
    replica = day.wan
    replica.job(**day.clip() | ONE_STEP)
    for which, size in ("second", (640, 640)), ("third", (960, 544)):
        before = counters["stats"]["unique_graphs"]
        first, warm = replica.jobs(**day.clip(*size) | ONE_STEP)
        graphs = counters["stats"]["unique_graphs"] - before
        figure = f"{beyond(first, warm)}, {graphs} graphs compiled"
        yield f"The {which} size that a replica sees", figure, "+1 s"


def first_job(day: Day) -> Rows:
    for what, target in ("no kernels on disk", ""), ("kernels on disk", "+3 s"):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            figure = process.submit(_first_job, day).result()
        yield f"A replica's first job, with {what}", figure, target


def _first_job(day: Day) -> str:
    os.environ[KERNELS] = str(day.folder / "kernels")
    os.environ.pop("TRITON_CACHE_DIR", None)
    started = now()
    replica = Replica(day, WAN)
    loading = now() - started  # Checking the attention kernels builds them, so this shows that.
    return f"{beyond(*replica.jobs(**day.clip() | ONE_STEP))}, after {loading:.1f} s of loading"


def weights(day: Day) -> Rows:
    model, file = "wan-2.2-ti2v-5b", day.folder / "transformer.safetensors"
    plain = {"compile": False, "attention": "torch", "offload": "none"}
    stage: Any = Replica(day, model, **plain).denoiser
    save_file({k: v.contiguous() for k, v in stage.experts[0].state_dict().items()}, file)
    catalog = Catalog(Settings.model_validate(day.settings(model, plain, transformer=str(file))))

    def rate(read: Callable[[], object]) -> float:
        release()
        started = now()
        read()
        return file.stat().st_size / 1e9 / (now() - started)

    def load() -> None:
        LocalPipeline(catalog).denoiser.load(day.name(model))

    reads = load, lambda: _read_bare(file, stage.device)
    rounds = [list(map(rate, reads)) for _ in range(day.repeats)]
    ours, bare = map(statistics.median, zip(*rounds, strict=True))
    file.unlink()
    figure = f"{ours:.2f} GB/s, {ours / bare:.0%} of a bare reader's {bare:.2f}"
    yield "Weights from the page cache to the GPU", figure, "80%"


def _read_bare(file: Path, device: torch.device) -> None:
    """As fast as the bytes can come: threads with a pinned buffer each, and no tensors to fill."""
    size = file.stat().st_size
    whole = torch.empty(size, dtype=torch.uint8, device=device)

    def read(reader: int) -> None:
        buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=whole.is_cuda)
        for at in range(reader * BUFFER_BYTES, size, READERS * BUFFER_BYTES):
            count = os.preadv(opened.fileno(), [buffer.numpy().data], at)
            whole[at : at + count].copy_(buffer[:count])

    with file.open("rb") as opened, ThreadPoolExecutor(READERS) as threads:
        list(threads.map(read, range(READERS)))


def from_zero(day: Day) -> Rows:
    what = f"`{DISTILLED}` from zero replicas to its first video"
    yield from _from_zero(day, day.settings(DISTILLED, {})["models"], what, "20 s")


def from_files(day: Day) -> Rows:
    [spec] = Catalog(Settings.model_validate(day.settings(DISTILLED, {})))
    loader, folder = Loader.detect(), day.folder / "files"
    shutil.copytree(loader.locate(spec.weights), folder)
    for listing in list(folder.rglob(f"*{SEEDED}")):
        _write_shards(listing.with_name(listing.name.removesuffix(SEEDED)), loader)
        listing.unlink()
    models = {spec.name: {"weights": str(folder), "speed": EXACT | day.speed}}
    yield from _from_zero(day, models, "The same from real files in the page cache", "")
    shutil.rmtree(folder)


def _write_shards(file: Path, loader: Loader) -> None:
    """A seeded file's tensors, in shards with an index, as large models are published."""
    checkpoint = Checkpoint(file)
    empty = {
        name: torch.empty(shape, dtype=loader.dtype, device="meta")
        for name, shape in checkpoint.shapes.items()
    }
    split = split_state_dict_into_shards_factory(
        empty,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=f"{file.stem}{{suffix}}{file.suffix}",
        max_shard_size=SHARD_BYTES,
    )

    def write(shard: str, names: list[str]) -> None:
        drawn = checkpoint.read(set(names), loader.device)
        tensors = {name: each.to(loader.dtype).cpu() for name, each in drawn}
        save_file(tensors, file.with_name(shard), {"format": "pt"})

    with ThreadPoolExecutor(READERS) as threads:
        list(threads.map(write, split.filename_to_tensors, split.filename_to_tensors.values()))
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        file.with_name(file.name + INDEX).write_text(json.dumps(index))


def _from_zero(day: Day, models: dict[str, Any], what: str, target: str) -> Rows:
    kernel_folder()  # The server's replicas inherit it, and find what this job compiles.
    os.environ.setdefault("CUDA_CACHE_PATH", str(Path.home() / ".nv/ComputeCache"))
    replica = Replica(day, DISTILLED)
    replica.job()
    plan, _ = plan_for(replica.catalog, {}, None)
    del replica
    release()
    graph = Graph(mkdtemp(dir=day.folder), {"models": models})
    graph.home.mkdir()
    (graph.home / "twins").symlink_to(home() / "twins")  # Writing them is no part of a start.
    with graph:
        times = [service.time_request(graph.url, plan, [], graph.folder).request for _ in range(2)]
    calls = re.findall(r"(job_\w+): (\w+ \w+) took ([\d.]+ s)", graph.log)
    first = [f"{call} {seconds}" for job, call, seconds in calls if job == calls[0][0]]
    yield what, "{:.1f} s, and then {:.2f} s".format(*times), target
    yield "Its calls, once the replicas have started", ", ".join(first), ""


def two_stages(day: Day) -> Rows:
    fields: dict[str, Any] = {"extra_params": {"two_stage": True}, "num_inference_steps": 2}
    fields |= {"width": 128, "height": 128} if day.tiny else {}
    for offload, target in ("none", ""), ("layers", "20 s"):
        first, warm = Replica(day, "ltx-2", offload=offload).jobs(**fields)
        release()
        figure = f"{spread(warm)}, after a first of {first:.1f} s"
        yield f"LTX-2 in two stages, with `offload: {offload}`", figure, target


# `two_stages` comes last, because torch keeps the host memory that offload has pinned.
PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (loras, sizes, clips, first_job, weights, from_zero, from_files, two_stages)
}
ON_ONE_REPLICA = "loras", "sizes", "clips"


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=", ".join(PARTS))] = None,
    tiny: Annotated[bool, typer.Option(help="Rehearse on the tiny twins")] = False,
    repeats: Annotated[int, typer.Option(min=1, help="Warm jobs behind each median")] = 3,
    speed: Pairs = None,
) -> None:
    """--speed sets a further option of every model."""
    if unknown := sorted(set(parts or ()) - PARTS.keys()):
        raise typer.BadParameter(f"{unknown[0]} is not one of {', '.join(PARTS)}")
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{gpu}, torch {torch.__version__}\n\n| What | Measured | Target |\n|---|---|---|")
    with TemporaryDirectory() as folder:
        day = Day(tiny, repeats, named(speed), Path(folder))
        for name in (name for name in PARTS if name in (parts or PARTS)):
            if name not in ON_ONE_REPLICA:
                day = replace(day)  # This lets go of the replica.
                torch.compiler.reset()
                release()
            for row in PARTS[name](day):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    typer.run(main)
