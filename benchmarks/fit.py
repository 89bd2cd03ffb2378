"""Whether each model makes its default size on a smaller GPU, served, by the whole GPU's peak.

    python -m benchmarks.fit --card-gib 23.5 hunyuan-1.5-720p-t2v --speed fp8=true

With no model named, it tries the whole catalog. See docs/guides/memory.md.
"""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from benchmarks.gpu import GpuMeter
from benchmarks.service import finished, post
from benchmarks.speed import COLD_STEPS, named, plan_for
from kinoray.config.catalog import TINY_PREFIX, Catalog
from kinoray.config.settings import Settings
from tests.support.graph import Graph
from tests.support.inprocess import wait_for

STAGES = "encoder", "denoiser", "vae"
Pairs = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE")]
Card = Annotated[float | None, typer.Option(help="This process holds the rest of the GPU")]
Shared = Annotated[bool, typer.Option(help="Hold nothing, and count only the server's processes")]


def main(
    models: Annotated[list[str] | None, typer.Argument()] = None,
    card_gib: Card = None,
    shared: Shared = False,
    speed: Pairs = None,
    field: Pairs = None,
    picture: Annotated[Path | None, typer.Option(help="For image-to-video models")] = None,
) -> None:
    """--speed sets an option of the models, and --field one of the requests."""
    names = models or [spec.name for spec in Catalog(Settings()) if spec.name != "demo"]
    entries = {
        name: {"speed": named(speed), "twin": None if name.startswith(TINY_PREFIX) else "full"}
        for name in names
    }
    settings = {"models": entries, "stages": {stage: {"idle_seconds": 1} for stage in STAGES}}
    catalog = Catalog(Settings.model_validate(settings))
    fields = {"num_inference_steps": COLD_STEPS} | named(field)
    planned = [plan_for(catalog, fields | {"model": name}, picture) for name in names]
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    columns = "Model", "Size", "GPU, GiB", "Techniques", "Stages' peaks, GiB", "Stages, s"
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    failures = []
    with (
        tempfile.TemporaryDirectory() as folder,
        GpuMeter(card_gib, shared) as gpu,
        Graph(folder, settings, env=gpu.env) as graph,
    ):
        for plan, pictures in planned:
            wait_for(lambda: not any(map(graph.replicas, STAGES)), 300, every=0.5)
            gpu.peak_gib()
            job = finished(graph.url, post(f"{graph.url}/v1/jobs", plan, pictures).json()["id"])
            size = f"{plan.width}x{plan.height}x{plan.num_frames}"
            cells = [plan.model, size, f"{gpu.peak_gib():.1f}", *outcome(job)]
            print("|", " | ".join(cells), "|", flush=True)
            if job["error"]:
                failures.append(graph.log[-6000:])
    if failures:
        raise SystemExit("\n".join(failures))


def outcome(job: dict[str, Any]) -> list[str]:
    if job["error"]:
        return [f"Failed: {job['error']['message']}", "", ""]
    peaks, seconds = job["metrics"]["stage_peak_memory_mb"], job["stage_durations"]
    return [
        ", ".join(job["take"]["techniques"]),
        ", ".join(f"{stage} {size / 1024:.1f}" for stage, size in peaks.items()),
        ", ".join(f"{stage} {each:.1f}" for stage, each in seconds.items()),
    ]


if __name__ == "__main__":
    typer.run(main)
