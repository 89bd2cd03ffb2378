"""Where the GPU's time goes, by kind of kernel."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.profiler import ProfilerActivity, profile

KINDS = {
    "attention": "kinoray_attention|^_attend|sdpa|fmha|flash",
    "preparing attention": "^_arrange|^_weigh|^_choose",
    "convolutions": "fprop|conv",
    "matrix products": "gemm|nvjet|cutlass|device_kernel",
    "norms, rotary and quantising": "^triton_|^_join|_quantise$|^_norm_and_turn",
    "other": "",
}
LISTED = 30


@contextmanager
def profiled(title: str) -> Iterator[None]:
    """Prints the seconds of each kind, and then of the longest kernels."""
    on_gpu = torch.cuda.is_available()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as found:
        yield
    kinds, kernels = Counter[str](), Counter[str]()
    for each in found.key_averages():
        spent = round(each.self_device_time_total if on_gpu else each.self_cpu_time_total)
        kinds[next(kind for kind, name in KINDS.items() if re.search(name, each.key))] += spent
        kernels[f"{each.count:5} x {each.key[:120]}"] += spent
    print(f"{title}:", ", ".join(f"{k} {spent / 1e6:.3f} s" for k, spent in kinds.most_common()))
    for kernel, spent in kernels.most_common(LISTED):
        print(f"  {spent / 1e6:7.4f} s {kernel}", flush=True)
