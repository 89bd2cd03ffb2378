"""Every use of torch's private parts. Each has a test that fails when torch changes it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import maybe_mark_dynamic as maybe_mark_dynamic
from torch._inductor.runtime.cache_dir_utils import default_cache_dir as default_cache_dir
from torch.distributed.tensor import DTensor

# The operators themselves, with no wrapper for the compiler to trace.
scaled_mm = torch._scaled_mm  # The public `functional.scaled_mm` is another operator.
addmm_activation = torch._addmm_activation
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention


def wake_compiler() -> None:
    """Import and hash what the first graph would, even one whose kernels are on disk."""
    import torch._inductor.compile_fx
    from torch._inductor.runtime.triton_compat import HAS_TRITON, triton_key

    torch._inductor.codecache.torch_key()
    if HAS_TRITON:
        triton_key()


def narrow_rows() -> Any:
    """The compiler's choices, with four warps for a norm or a quantising over a token's channels.

    Its own sixteen load only 8 bytes at a time, and take up to half as long again.
    """
    from torch._inductor.choices import InductorChoices
    from torch._inductor.codegen.triton import FixedTritonConfig
    from torch._inductor.runtime.hints import ReductionHint

    walk = FixedTritonConfig({"XBLOCK": 1, "R0_BLOCK": 1024, "num_warps": 4})

    class Choices(InductorChoices):
        def triton_kernel_kwargs(self, kind: Any, features: Any, tilings: Any, given: Any) -> Any:
            width = features.reduction_numel
            is_wide = width.is_Integer and 1024 < width <= 8192
            is_plain = {*given, *tilings[0]} == {"features", "tiling_scores", "x", "r0_"}
            if is_wide and is_plain and features.get_reduction_hint() == ReductionHint.INNER:
                return given | {"override_persistent_reduction": False, "fixed_config": walk}
            return given

        def uuid(self) -> str:
            return repr(walk)

    return Choices()


def use_narrow_rows() -> None:
    """For the whole process, since a thread keeps the choices of its first graph."""
    from torch._inductor import config

    config.inductor_choices_class = narrow_rows


def recast(kind: type[nn.Module], *modules: Any) -> None:
    """Give modules a subclass's `forward`. New ones would lose their hooks and their place."""
    for module in modules:
        module.__class__ = kind


def set_tensor(layer: nn.Module, name: str, tensor: Tensor) -> None:
    """`setattr` would drop the values while another thread builds a skeleton."""
    if name in layer._parameters:
        layer._parameters[name] = nn.Parameter(tensor, requires_grad=False)
    else:
        layer._buffers[name] = tensor


def version(tensor: Tensor) -> int:
    """Grows with each change in place."""
    return tensor._version


def local(parameter: Tensor) -> Tensor:
    """The very tensor that a layer computes with in this process. `to_local` may give a view."""
    return parameter._local_tensor if isinstance(parameter, DTensor) else parameter
