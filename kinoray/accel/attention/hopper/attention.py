"""Our kernels, for tensors as the transformers hold them."""

from collections.abc import Callable

import torch
from torch import Tensor

from kinoray.accel.attention.hopper import BLOCK, choice, keys, values
from kinoray.accel.attention.hopper.launch import launch as launch
from kinoray.accel.attention.tiling import Tiling

Launch = Callable[..., None]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    eight_bit: bool = False,
    launch: Launch = launch,
    fp8: bool = False,
) -> Tensor:
    """The three are [batch, tokens, heads, head size]. `fp8` goes with `eight_bit`."""
    query, key, value = map(_aligned, (query, key, value))
    out = query.new_empty(query.shape)
    with torch.cuda.device_of(query):
        key, scales = keys.arrange(key, None, eight_bit, fp8) if eight_bit else (key, None)
        value, *value_scales = values.arrange(value, None) if fp8 else (value,)
        launch(query, key, value, out, scales, None, None, *value_scales)
    return out


def attend_sparsely(
    given: tuple[Tensor, Tensor, Tensor],
    tiling: Tiling,
    keep: int,
    out: Tensor,
    eight_bit: bool,
    launch: Launch = launch,
    fp8: bool = False,
) -> None:
    """Write the video's rows of `out`, each from `keep` blocks of the video and from the text."""
    query, key, value = map(_aligned, given)
    with torch.cuda.device_of(query):
        samples, blocks = query[:, tiling.samples], len(tiling.video) // BLOCK
        key, scales = keys.arrange(key, tiling.order, eight_bit, fp8)
        kept = choice.choose_blocks(samples, key, None, blocks, keep, scales)
        value, *value_scales = (
            values.arrange(value, tiling.order)
            if fp8
            else keys.arrange(value, tiling.order, eight_bit=False)[:1]
        )
        launch(query, key, value, out, scales, kept, tiling.video, *value_scales)


def _aligned(tensor: Tensor) -> Tensor:
    """The copy engine takes only runs that start at multiples of 16 bytes."""
    *strides, last = tensor.stride()
    if last == 1 and all(n and n % 8 == 0 for n in strides) and tensor.storage_offset() % 8 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
