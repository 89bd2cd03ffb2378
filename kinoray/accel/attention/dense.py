"""Dense attention without a mask, on the fastest kernel that takes the tensors."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kinoray.accel.attention import hopper, kernels

__all__ = ["attend"]

FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


# An operator of its own is opaque to the compiler, so lengths never become guards on a graph.
@torch.library.custom_op("kinoray::attend", mutates_args=())
def attend(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None = None) -> Tensor:
    """All tensors are [batch, tokens, heads, head size].

    `lengths`, on the CPU, says how many leading keys count for each item of the batch. Cutting
    the rest off keeps the fast kernels, which take no mask.
    """
    if lengths is None:
        return _dense(query, key, value).contiguous()
    return torch.cat(
        [
            _dense(query[item, None], key[item, None, :length], value[item, None, :length])
            for item, length in enumerate(lengths.tolist())
        ]
    ).contiguous()


@attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None = None) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


def _dense(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    is_long = min(query.shape[1], key.shape[1]) >= hopper.FEWEST_TOKENS
    if is_long and (name := kernels.name_for("dense", query)):
        return kernels.attend(name, query, key, value, eight_bit=False)
    return by_torch(query, key, value)


def by_torch(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    _settle_order(query.device)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    with sdpa_kernel(FASTEST_FIRST, set_priority=True):
        return scaled_dot_product_attention(query, key, value).transpose(1, 2)


@cache
def _settle_order(device: torch.device) -> None:
    """Torch puts cuDNN first in its first call. Inside `sdpa_kernel`, leaving would undo that."""
    scaled_dot_product_attention(*torch.zeros(3, 1, 1, 1, 8, device=device))
