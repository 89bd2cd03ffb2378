"""Each attention kernel that can run, at each family's shape: python -m benchmarks.attention

Times include choosing the blocks, reordering the tokens and quantising. The error is against
torch's kernel. Sparse rows have none: random data says nothing of what leaving blocks out costs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import typer
from torch import Tensor

from benchmarks.contenders import race
from kinoray.accel.attention import check, kernels, sparse
from kinoray.accel.attention.dense import by_torch
from kinoray.accel.attention.tiling import Video
from kinoray.loading.loader import Loader

SHAPES = {
    # The guidance branches of a pass, the video, the text's tokens, the heads and their size.
    "hunyuan-1.5 832x480x121": (1, Video((31, 30, 52)), 64, 16, 128),
    "wan-2.2-a14b 832x480x81": (1, Video((21, 30, 52)), 0, 40, 128),
    "anisora-v1 720x480x81": (1, Video((21, 30, 45), start=226), 226, 48, 64),
    "ltx-2 768x512x121": (2, Video((16, 16, 24)), 0, 32, 128),
    "anima 1024x1024": (2, Video((1, 64, 64)), 0, 16, 128),
    "demo 512x256x65": (1, Video((17, 8, 16)), 0, 3, 64),
}


def contenders(given: Tensor, video: Video, density: float) -> dict[str, Callable[[], Tensor]]:
    query, key, value = given

    def sparsely(name: str | None, eight_bit: bool, fp8: bool = False) -> Tensor:
        out = torch.empty_like(query)
        with kernels.using(kernels.Kernels(None, None, name, query.shape[-1])):
            sparse.attend_sparsely(query, key, value, video, density, out, eight_bit, fp8)
        return out

    dense: dict[str, Callable[[], Tensor]] = {"dense, torch": partial(by_torch, query, key, value)}
    sparser: dict[str, Callable[[], Tensor]] = {"sparse, torch": partial(sparsely, None, False)}
    for work, names in check.ABLE.items():
        for name in (name for name in names if not check.obstacle(name, query)):
            if work == "sparse":
                for bits in 16, 8:
                    sparser[f"sparse, {name}, {bits}-bit"] = partial(sparsely, name, bits == 8)
            else:
                call = partial(kernels.attend, name, query, key, value, work == "eight_bit")
                dense[f"dense, {name}, {16 if work == 'dense' else 8}-bit"] = call
    if not check.obstacle("hopper", query):
        dense["dense, hopper, FP8"] = partial(
            kernels.attend, "hopper", query, key, value, True, True
        )
        sparser["sparse, hopper, FP8"] = partial(sparsely, "hopper", True, True)
    return dense | sparser if video.grid[0] > 1 else dense


@torch.no_grad()
def main(
    only: Annotated[str, typer.Option(help="The start of a shape's name")] = "",
    density: float = 0.3,
) -> None:
    loader = Loader.detect()
    print(torch.cuda.get_device_name() if loader.device.type == "cuda" else "CPU")
    print("| Shape | Kernel | Time, ms | Speed-up | Error |\n" + "|---" * 5 + "|")
    for shape, (batch, video, text, heads, size) in SHAPES.items():
        if not shape.startswith(only):
            continue
        torch.compiler.reset()
        sizes = 3, batch, math.prod(video.grid) + text, heads, size
        given = torch.randn(sizes, device=loader.device, dtype=loader.dtype)
        calls = contenders(given, video, density)
        times, truth = race(calls), calls["dense, torch"]().float()
        for name, call in calls.items():
            speed = f"{times[name]:.2f} | {times['dense, torch'] / times[name]:.2f}x"
            error = f"{(call().float() - truth).norm() / truth.norm():.1%}" * ("dense" in name)
            print(f"| {shape} | {name} | {speed} | {error} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
