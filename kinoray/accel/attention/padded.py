"""Attention to a prompt whose padding counts, as Wan's does.

The keys of the padding are all equal, and so are its values. One key that weighs as much as all of
them therefore gives the same result.
"""

import torch
from torch import Tensor

from kinoray.accel.attention import kernels
from kinoray.accel.attention.dense import attend
from kinoray.accel.operators import opaque

LEAST_PADDING = 0.25
"""As a share of the keys. With less, torch's kernels are faster over all of them."""


@opaque("attend_padded", lambda query, *_: query.new_empty(query.shape))
def attend_padded(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor) -> Tensor:
    """`attend` to every key. `lengths`, on the CPU, says where each item's padding starts."""
    length = max(lengths.tolist())
    padding = key.shape[1] - length
    if padding <= LEAST_PADDING * key.shape[1] or not kernels.name_for("padded", query):
        return attend(query, key, value)
    from kinoray.accel.attention import portable

    query, key, value = (each.contiguous() for each in (query, key, value))
    mixed, kept = torch.empty_like(query), slice(length + 1)
    with torch.cuda.device_of(query):
        portable.launch(query, key[:, kept], value[:, kept], mixed, None, repeats=padding)
    return mixed
