"""Extend clips through `serve run` and HTTP: python -m benchmarks.extend phone.mov

The first clip finds no replica up. See docs/performance.md.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import torch
import typer

from benchmarks.fit import Card, Shared, outcome
from benchmarks.gpu import GpuMeter
from benchmarks.service import HTTP, finished
from benchmarks.speed import EXACT, PROMPT
from kinoray.config.catalog import TINY_PREFIX
from kinoray.media.inputs import describe_clip
from tests.support.graph import Graph


def main(
    clips: list[Path],
    model: str = "ltx-2.3-distilled",
    seconds: Annotated[float, typer.Option(help="Of the new part")] = 3,
    card_gib: Card = None,
    shared: Shared = False,
) -> None:
    entry = {"speed": EXACT, "twin": None if model.startswith(TINY_PREFIX) else "full"}
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    columns = "Clip", "Given", "Made", "Request, s", "GPU, GiB", "Techniques", "Peaks", "Stages, s"
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    with (
        TemporaryDirectory() as folder,
        GpuMeter(card_gib, shared) as gpu,
        Graph(folder, {"models": {model: entry}}, env=gpu.env) as graph,
    ):
        for clip in clips:
            started = time.perf_counter()
            reply = HTTP.post(
                f"{graph.url}/v1/videos/extensions",
                data={"model": model, "prompt": PROMPT, "seconds": seconds, "seed": 0},
                files={"video": (clip.name, clip.read_bytes())},
            )
            if reply.is_error:
                raise SystemExit(reply.text)
            if (job := finished(graph.url, reply.json()["id"]))["error"]:
                raise SystemExit(f"{job['error']['message']}\n{graph.log[-6000:]}")
            made = Path(folder, "longer.mp4")
            made.write_bytes(HTTP.get(f"{graph.url}/v1/videos/{job['id']}/content").content)
            cost = f"{time.perf_counter() - started:.1f}", f"{gpu.peak_gib():.1f}"
            cells = clip.name, _described(clip), _described(made), *cost, *outcome(job)
            print("|", " | ".join(cells), "|", flush=True)


def _described(file: Path) -> str:
    clip = describe_clip(file)
    sound = "with" if clip.has_sound else "without"
    return f"{clip.width}x{clip.height}, {clip.seconds:.2f} s at {clip.fps:g} fps, {sound} sound"


if __name__ == "__main__":
    typer.run(main)
