"""Our attention kernel beside torch's, at each family's shape: python -m benchmarks.attention

Times include choosing the blocks, reordering the tokens and quantising. The error is against
torch's kernel over the same blocks: random data says nothing of what leaving blocks out costs.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from benchmarks.contenders import race
from kinoray.accel import hopper, sparse
from kinoray.accel.attention import by_torch
from kinoray.accel.sparse import Video
from kinoray.runtime import Runtime

SHAPES = {
    # The guidance branches of a pass, the video, the text's tokens, the heads and their size.
    "hunyuan-1.5 832x480x121": (1, Video((31, 30, 52)), 64, 16, 128),
    "wan-2.2-a14b 832x480x81": (1, Video((21, 30, 52)), 0, 40, 128),
    "anisora-v1 720x480x81": (1, Video((21, 30, 45), start=226), 226, 48, 64),
    "ltx-2 768x512x121": (2, Video((16, 16, 24)), 0, 32, 128),
    "anima 1024x1024": (2, Video((1, 64, 64)), 0, 16, 128),
    "demo 512x256x65": (1, Video((17, 8, 16)), 0, 3, 64),
}


def contenders(
    given: Tensor, video: Video, density: float
) -> Iterator[dict[str, Callable[[], Tensor]]]:
    """The dense calls by name, and then the sparse ones. Torch's kernel comes first."""
    query, key, value = given
    ours: dict[str, dict[str, Any]] = {}
    dense: dict[str, Callable[[], Tensor]] = {"dense, torch": partial(by_torch, query, key, value)}
    if hopper.takes(given):
        from kinoray.accel.hopper.attention import attend

        ours = {f"ours, {bits}-bit": {"eight_bit": bits == 8} for bits in (16, 8)}
        for name, how in ours.items():
            dense[f"dense, {name}"] = partial(attend, query, key, value, **how)
    yield dense

    def sparsely(**how: Any) -> Tensor:
        out = torch.empty_like(query)
        for *item, own in zip(query, key, value, out, strict=True):
            sparse.attend_sparsely(item[0], item[1], item[2], video, density, own, **how)
        return out

    if video.grid[0] > 1:
        kinds = {"torch": {"kernel": sparse.by_flex if given.is_cuda else None}} | ours
        yield {f"sparse, {name}": partial(sparsely, **how) for name, how in kinds.items()}


@torch.no_grad()
def main(
    only: Annotated[str, typer.Option(help="The start of a shape's name")] = "",
    density: float = 0.3,
) -> None:
    runtime = Runtime.detect()
    print(torch.cuda.get_device_name() if runtime.device.type == "cuda" else "CPU")
    print("| Shape | Kernel | Time, ms | Speed-up | Error |\n" + "|---" * 5 + "|")
    for shape, (batch, video, text, heads, size) in SHAPES.items():
        if not shape.startswith(only):
            continue
        torch.compiler.reset()
        sizes = 3, batch, math.prod(video.grid) + text, heads, size
        given = torch.randn(sizes, device=runtime.device, dtype=runtime.dtype)
        groups = list(contenders(given, video, density))
        times = race({name: call for calls in groups for name, call in calls.items()})
        for calls in groups:
            truth = next(iter(calls.values()))().float()
            for name, call in calls.items():
                error = (call().float() - truth).norm() / truth.norm()
                speed = f"{times[name]:.2f} | {times['dense, torch'] / times[name]:.2f}x"
                print(f"| {shape} | {name} | {speed} | {error:.1%} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
