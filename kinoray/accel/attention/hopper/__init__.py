"""Attention kernels of our own, for Hopper GPUs (H100, H200).

Their modules need NVIDIA's libraries, so they are imported only once a GPU is known to take them.
"""

from functools import cache

import torch
from torch import Tensor

BLOCK = 128
ONES = 8
"""Rows of ones beside each block of FP8 values, by which their product also sums the weights."""
HEAD_SIZES = 64, 128
FEWEST_TOKENS = 4096
"""Dense attention among fewer is left to torch's kernels."""


def takes(query: Tensor) -> bool:
    is_fit = query.dtype == torch.bfloat16 and query.shape[-1] in HEAD_SIZES
    return is_fit and _is_hopper(query.device)


@cache
def _is_hopper(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) == (9, 0)
