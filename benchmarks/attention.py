"""Attention kernels beside dense, at each family's shape: python -m benchmarks.attention

Times include choosing the blocks, reordering the tokens and quantising. The error is against the
product's kernel over the same blocks: random data says nothing of what leaving blocks out costs.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import torch
import typer
from torch import Tensor

from benchmarks.contenders import now
from kinoray.accel.attention import attend
from kinoray.accel.sparse import Video, attend_sparsely
from kinoray.runtime import Runtime

SHAPES = {
    # The video, the text's tokens, the heads and their size.
    "hunyuan-1.5 832x480x121": (Video((31, 30, 52)), 64, 16, 128),
    "wan-2.2-a14b 832x480x81": (Video((21, 30, 52)), 0, 40, 128),
    "anisora-v1 720x480x81": (Video((21, 30, 45), start=226), 226, 48, 64),
    "ltx-2 768x512x121": (Video((16, 16, 24)), 0, 32, 128),
    "demo 512x256x65": (Video((17, 8, 16)), 0, 3, 64),
}
DENSITIES = 0.3, 0.5
RUNS = 5


def milliseconds(call: Callable[[], object]) -> float:
    call()
    times = []
    for _ in range(RUNS):
        started = now()
        call()
        times.append(now() - started)
    return 1000 * statistics.median(times)


def contenders(given: Tensor, video: Video) -> Iterator[dict[str, Callable[[], Tensor]]]:
    """For each density, calls by name. The product's comes first."""
    query, key, value = given
    candidates = {}
    if given.is_cuda:
        from benchmarks.triton_attention import by_triton

        candidates = {f"Triton, {n}-bit": partial(by_triton, eight_bit=n == 8) for n in (16, 8)}

    def sparse(density: float, kernel: Callable[..., Tensor] | None) -> Tensor:
        out = torch.empty_like(query)
        attend_sparsely(query, key, value, video, density, out, kernel=kernel)
        return out

    dense = {name: partial(kernel, query, key, value) for name, kernel in candidates.items()}
    yield {"dense": lambda: attend(*given[:, None])[0], **dense}
    for density in DENSITIES:
        kernels = {f"sparse {density}": None} | {
            f"sparse {density}, {name}": kernel for name, kernel in candidates.items()
        }
        yield {name: partial(sparse, density, kernel) for name, kernel in kernels.items()}


@torch.no_grad()
def main(only: Annotated[str, typer.Option(help="The start of a shape's name")] = "") -> None:
    runtime = Runtime.detect()
    print(torch.cuda.get_device_name() if runtime.device.type == "cuda" else "CPU")
    print("| Shape | Kernel | Time, ms | Speed-up | Error |\n" + "|---" * 5 + "|")
    for shape, (video, text, heads, size) in SHAPES.items():
        if not shape.startswith(only):
            continue
        torch.compiler.reset()
        sizes = 3, math.prod(video.grid) + text, heads, size
        given, times = torch.randn(sizes, device=runtime.device, dtype=runtime.dtype), []
        for calls in contenders(given, video):
            truth = next(iter(calls.values()))().float()
            for name, call in calls.items():
                times.append(milliseconds(call))
                error = (call().float() - truth).norm() / truth.norm()
                cells = f"{times[-1]:.1f} | {times[0] / times[-1]:.2f}x | {error:.1%}"
                print(f"| {shape} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
