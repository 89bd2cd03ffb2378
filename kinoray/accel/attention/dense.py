"""Dense attention without a mask, on the fastest kernel that takes the tensors."""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from kinoray.accel.attention import hopper, kernels
from kinoray.accel.operators import opaque
from kinoray.accel.torch_private import cudnn_attention, flash_attention

__all__ = ["attend"]

FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
FEW_QUERIES = 8192
"""Over all heads. So few leave half of a GPU idle, unless the kernel shares out the keys too.
FlashAttention does, and is then up to five times as fast as cuDNN."""


def _empty(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None = None) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


# An operator of its own is opaque to the compiler, so lengths never become guards on a graph.
@opaque("attend", _empty)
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


def _dense(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    is_long = min(query.shape[1], key.shape[1]) >= hopper.FEWEST_TOKENS
    if is_long and (name := kernels.name_for("dense", query)):
        return kernels.attend(name, query, key, value, eight_bit=False)
    return by_torch(query, key, value)


def by_torch(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The kernel is called by name. `sdpa_kernel` is slow, and changes the order for others."""
    is_few = query.shape[1] * query.shape[2] <= FEW_QUERIES
    given = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if query.is_cuda and query.shape[3] % 8 == 0:
        call = SDPAParams(*given, None, 0.0, False, False)
        if is_few and can_use_flash_attention(call):
            return flash_attention(*given)[0].transpose(1, 2)
        if can_use_cudnn_attention(call):
            return cudnn_attention(*given, None, False)[0].transpose(1, 2)
    return scaled_dot_product_attention(*given).transpose(1, 2)
