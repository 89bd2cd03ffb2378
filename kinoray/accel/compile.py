"""Compile a transformer's repeated blocks. They share one graph, so this costs one block's time."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kinoray.accel.gelu import fuse_gelu
from kinoray.accel.layout import Layout
from kinoray.accel.torch_private import (
    default_cache_dir,
    maybe_mark_dynamic,
    use_narrow_rows,
    wake_compiler,
)
from kinoray.config.settings import home

__all__ = ["KERNELS", "RECOMPILE_LIMIT", "compile_blocks", "compiled", "varying"]

KERNELS = "TORCHINDUCTOR_CACHE_DIR"
RECOMPILE_LIMIT = 128
"""Graphs per block class. Sizes turn symbolic once they vary, so real use stays far below it."""


def waking() -> Future[None]:
    """Get the compiler ready on another thread, while this one reads the weights."""
    kernel_folder()
    thread = ThreadPoolExecutor(1, thread_name_prefix="kinoray-compiler")
    awake = thread.submit(wake_compiler)
    thread.shutdown(wait=False)
    return awake


def compile_blocks(
    network: nn.Module, layout: Layout, device: torch.device, any_size: bool = False
) -> None:
    for block in layout.each_block(network):
        if device.type == "cuda":
            fuse_gelu(block)
        # Not the whole call: hooks that bring the weights in must stay outside the graph.
        forward = compiled(block.forward)
        block.forward = partial(_at_any_size, forward) if any_size else forward


def _at_any_size(forward: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """Left alone, torch compiles for the first size that it sees, and again for all others.

    A block's streams of tokens come first, as [batch, tokens, width]. Any other size that equals
    their length, as in a rotary table, is taken to follow it, unless it may be the batch's.
    """
    streams = [each for each in given[:2] if isinstance(each, Tensor) and each.ndim == 3]
    batches = {(0, len(each)) for each in streams}
    lengths = {each.shape[1] for each in streams} - {1}
    for tensor in _tensors([*given, *named.values()]):
        for dim, size in enumerate(tensor.shape[:-1]):
            if size in lengths and (dim, size) not in batches:
                varying(tensor, dim)
    return forward(*given, **named)


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)
        elif is_dataclass(value):
            yield from _tensors(vars(value).values())


def kernel_folder() -> Path:
    """Where compiled kernels are kept. This tells torch and Triton too."""
    # Torch writes its default, a temporary folder, into the variable as soon as it is imported.
    if os.environ.get(KERNELS, default_cache_dir()) == default_cache_dir():
        os.environ[KERNELS] = str(home() / "kernels")
    os.environ.setdefault("TRITON_CACHE_DIR", f"{os.environ[KERNELS]}/triton")
    return Path(os.environ[KERNELS])


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    kernel_folder()
    use_narrow_rows()
    # With `fullgraph`, a break in the graph or the limit is an error, never a quiet slow path.
    torch.compiler.config.recompile_limit = RECOMPILE_LIMIT
    return torch.compile(function, fullgraph=True)


def varying(tensor: Tensor, dim: int) -> Tensor:
    """Say that a size follows the prompt, so that the first graph already serves every length."""
    maybe_mark_dynamic(tensor, dim)
    return tensor
