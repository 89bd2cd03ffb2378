"""Fused linear layers beside separate ones, at each family's shape: python -m benchmarks.linear"""

import torch
from torch.nn.functional import gelu, linear

from benchmarks.contenders import race
from kinoray.accel.gelu import linear_gelu

SHAPES = {
    # The tokens of a pass, their width, and that of the feed-forward layer.
    "hunyuan-1.5 832x480x121": (48360, 2048, 8192),
    "wan-2.2-a14b 832x480x81": (32760, 5120, 13824),
    "anisora-v1 720x480x81": (28576, 3072, 12288),
    "ltx-2 768x512x121": (12288, 4096, 16384),
    "anima 1024x1024": (8192, 2048, 8192),
}


def milliseconds(tokens: int, width: int, wider: int) -> dict[str, float]:
    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    x, weights, biases = draw(tokens, width), draw(3, width, width) / width**0.5, draw(3, width)
    up = draw(wider, width) / width**0.5, draw(wider)
    return race(
        {
            "Q, K and V apart": lambda: list(map(linear, [x] * 3, weights, biases)),
            "As one product": lambda: linear(x, weights.flatten(0, 1), biases.flatten()),
            "GELU apart": lambda: gelu(linear(x, *up), approximate="tanh"),
            "GELU in the product": lambda: linear_gelu(x, *up),
        }
    )


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, in ms")
    for index, (name, sizes) in enumerate(SHAPES.items()):
        times = milliseconds(*sizes)
        if index == 0:
            print("| Shape |", " | ".join(times), "|\n" + "|---" * 5 + "|")
        print(f"| {name} |", " | ".join(f"{each:.2f}" for each in times.values()), "|", flush=True)


if __name__ == "__main__":
    main()
