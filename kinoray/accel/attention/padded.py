"""Attention to a prompt whose padding counts, as Wan's does.

The keys of the padding are all equal, and so are its values. A few of them that weigh as much as
all therefore give the same result.
"""

import torch
from torch import Tensor

from kinoray.accel.attention import kernels
from kinoray.accel.attention.dense import attend
from kinoray.accel.operators import opaque

LONGEST = 255
"""The kernel holds 256 keys: the prompt's, and at least one of the padding."""


@opaque("attend_padded", lambda query, *_: query.new_empty(query.shape))
def attend_padded(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor) -> Tensor:
    """`attend` to every key. `lengths`, on the CPU, says where each item's padding starts."""
    length = max(lengths.tolist())
    if length > min(LONGEST, key.shape[1] - 1) or not kernels.name_for("padded", query):
        return attend(query, key, value)
    from kinoray.accel.attention.hopper import few_keys

    query, key, value = (each.contiguous() for each in (query, key, value))
    mixed = torch.empty_like(query)
    with torch.cuda.device_of(query):
        few_keys.launch(query, key, value, mixed, length)
    return mixed
