"""The attention kernels beside torch's, by their names in `speed.attention`, and which are in use.

Each is imported only when it is called, since it may need a GPU or another package.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from typing import Literal

from torch import Tensor

from kinoray.accel.attention import hopper
from kinoray.accel.attention.tiling import Tiling

Work = Literal["dense", "eight_bit", "sparse", "padded"]
PACKAGES = {"flash": "flash_attn", "flash3": "flash_attn_interface", "sage": "sageattention"}


@dataclass(frozen=True)
class Kernels:
    """A name for each kind of work. `None` leaves it to torch, which has nothing in 8 bits."""

    dense: str | None = "hopper"
    eight_bit: str | None = "hopper"
    sparse: str | None = "hopper"
    head_size: int | None = None
    """The size that they were checked at."""
    padded: str | None = None


_DEFAULT = Kernels()
_in_use: ContextVar[Kernels] = ContextVar("kernels", default=_DEFAULT)


@contextmanager
def using(kernels: Kernels) -> Iterator[None]:
    token = _in_use.set(kernels)
    try:
        yield
    finally:
        _in_use.reset(token)


def name_for(work: Work, query: Tensor) -> str | None:
    """The kernel in use, if it takes such a query."""
    kernels = _in_use.get()
    name: str | None = getattr(kernels, work)
    takes = hopper.takes(query) if name == "hopper" else query.shape[-1] == kernels.head_size
    return name if takes else None


def attend(
    name: str, query: Tensor, key: Tensor, value: Tensor, eight_bit: bool, fp8: bool = False
) -> Tensor:
    """The three are [batch, tokens, heads, head size]. Only `hopper` takes `fp8`."""
    if name not in PACKAGES:
        from kinoray.accel.attention import portable
        from kinoray.accel.attention.hopper import attention as ours

        launch = ours.launch if name == "hopper" else portable.launch
        return ours.attend(query, key, value, eight_bit, launch, fp8)
    package = import_module(PACKAGES[name])
    given = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
    if name == "sage":
        return package.sageattn(*given, tensor_layout="NHD").contiguous()
    return package.flash_attn_func(*given)


def attend_sparsely(
    name: str,
    given: tuple[Tensor, Tensor, Tensor],
    tiling: Tiling,
    keep: int,
    out: Tensor,
    eight_bit: bool,
    fp8: bool = False,
) -> None:
    from kinoray.accel.attention import portable
    from kinoray.accel.attention.hopper import attention as ours

    launch = ours.launch if name == "hopper" else portable.launch
    ours.attend_sparsely(given, tiling, keep, out, eight_bit, launch, fp8)
