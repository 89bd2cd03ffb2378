"""Our kernel, for tensors as the transformers hold them."""

import torch
from torch import Tensor

from kinoray.accel.hopper import keys
from kinoray.accel.hopper.launch import launch


def attend(
    query: Tensor, key: Tensor, value: Tensor, kept: Tensor | None = None, eight_bit: bool = False
) -> Tensor:
    """The three are [batch, tokens, heads, head size], and `kept` is as `choose_blocks` gives."""
    query, key, value = map(_aligned, (query, key, value))
    with torch.cuda.device(query.device):
        key, scales = keys.quantise(key) if eight_bit else (key, None)
        kept = None if kept is None else kept.int().contiguous()
        return launch(query, key, value, scales, kept)


def _aligned(tensor: Tensor) -> Tensor:
    """The copy engine takes only runs that start at multiples of 16 bytes."""
    *strides, last = tensor.stride()
    if last == 1 and all(n and n % 8 == 0 for n in strides) and tensor.storage_offset() % 8 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
