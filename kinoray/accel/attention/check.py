"""Choose a model's attention kernels when it loads, and check each against plain attention."""

import logging
from importlib.util import find_spec

import torch
from torch import Tensor

from kinoray.accel.attention import hopper, kernels, sparse
from kinoray.accel.attention.kernels import PACKAGES, Kernels, Work
from kinoray.accel.attention.padded import LONGEST, attend_padded
from kinoray.accel.attention.tiling import Video
from kinoray.errors import LoadError
from kinoray.models.speed import Attention, Speed

ABLE: dict[Work, tuple[str, ...]] = {
    "dense": ("hopper", "flash", "flash3"),
    "eight_bit": ("hopper", "sage", "triton"),
    "sparse": ("hopper", "triton"),
    "padded": ("hopper",),
}
"""The kernels for each kind of work, best first."""
ALLOWED = {False: 0.01, True: 0.05}
"""The relative error, in 16 bits and in 8."""
VIDEO, TEXT, FRAME, PADDED = Video((9, 16, 16)), 41, 256, 512

log = logging.getLogger(__name__)


def choose(
    speed: Speed, head_size: int, device: torch.device, dtype: torch.dtype, pads: bool = False
) -> Kernels:
    """A `LoadError` if a kernel's result differs, or if the one that was asked for cannot run."""
    asked, like = speed.attention, torch.empty((0, head_size), device=device, dtype=dtype)
    has_8_bits = any(each.int8_attention_after is not None for each in speed.served())
    has_fp8 = any(each.fp8_attention_after is not None for each in speed.served())
    is_sparse = any(each.sparse_attention for each in speed.served())
    used: dict[Work, bool] = {"dense": True, "eight_bit": has_8_bits, "sparse": is_sparse}
    used["padded"] = pads
    if asked not in ("auto", "torch"):
        if not any(used[work] and asked in ABLE[work] for work in used):
            raise LoadError(
                f"`speed.attention: {asked}` serves only the approximations of `fast` and "
                "`turbo`, and this model has none; set a preset, or leave it out"
            )
        if lacking := obstacle(asked, like):
            raise LoadError(f"`speed.attention: {asked}` needs {lacking}; choose another")

    def first_to_pass(work: Work) -> str | None:
        for name in _candidates(asked, work, like) if used[work] else ():
            try:
                errors = _errors(name, work, like, has_8_bits)
                if has_fp8 and name == "hopper" and work != "dense":
                    errors += _errors(name, work, like, has_8_bits, fp8=True)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Such as a package built for another torch or GPU.
                if name == asked:
                    raise LoadError(f"`speed.attention: {name}` cannot run: {error!r}") from None
                log.warning("the attention kernel `%s` is left out: %r", name, error)
                continue
            for eight_bit, found in errors:
                if not found <= ALLOWED[eight_bit]:
                    raise LoadError(
                        f"the attention kernel `{name}` is {found:.1%} from plain attention, where "
                        f"{ALLOWED[eight_bit]:.0%} is allowed; set `speed.attention: torch`"
                    )
            return name
        return None

    dense, in_8_bits, sparsely, padded = map(first_to_pass, used)
    return Kernels(dense, in_8_bits, sparsely, head_size, padded)


def _candidates(asked: Attention, work: Work, like: Tensor) -> list[str]:
    if asked == "torch":
        return []
    if asked in ABLE[work]:
        return [asked]
    # Naming any other kernel turns the Hopper kernel off, for every kind of work.
    names = [name for name in ABLE[work] if asked == "auto" or name == "triton"]
    return [name for name in names if not obstacle(name, like)]


def obstacle(name: str, like: Tensor) -> str | None:
    """What the kernel needs for such a query, and does not have."""
    if name in PACKAGES and not find_spec(PACKAGES[name]):
        return f"the package `{PACKAGES[name]}`"
    if like.shape[-1] not in hopper.HEAD_SIZES:
        return f"heads of size 64 or 128, not {like.shape[-1]}"
    if name == "hopper" and not hopper.takes(like):
        return "a Hopper GPU (H100, H200)"
    return None if is_modern(like.device) else "an NVIDIA GPU of compute capability 8.0 or more"


def is_modern(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


@torch.no_grad()
def _errors(
    name: str, work: Work, like: Tensor, has_8_bits: bool, fp8: bool = False
) -> list[tuple[bool, float]]:
    """For each trial, whether it was in 8 bits, and its relative error."""
    count, generator = VIDEO.grid[0] * FRAME, torch.Generator().manual_seed(0)
    shape = 3, 1, count + TEXT, 2, like.shape[-1]  # The last block of keys is short.
    query, key, value = torch.randn(shape, generator=generator).to(like)
    if work == "padded":
        return [(False, _padded_error(name, query, key, value, each)) for each in (TEXT, LONGEST)]
    if work != "sparse":
        mixed = kernels.attend(name, query, key, value, work == "eight_bit", fp8)
        return [(work == "eight_bit", _error(mixed, query, key, value))]

    def sparsely(density: float, eight_bit: bool) -> tuple[bool, float]:
        mixed = torch.full_like(query, torch.nan)
        with kernels.using(Kernels(None, None, name, like.shape[-1])):
            sparse.attend_sparsely(query, key, value, VIDEO, density, mixed, eight_bit, fp8)
        return eight_bit, _error(mixed, query, key, value)

    with_all_blocks = sparsely(1, fp8)
    # Each token now seeks its own place in the first frame, so the right blocks lose nothing.
    key[:, :FRAME] *= 2
    query[:, :count] = key[:, :FRAME].repeat(1, VIDEO.grid[0], 1, 1)
    return [with_all_blocks, sparsely(0.3, has_8_bits)]


def _padded_error(name: str, query: Tensor, key: Tensor, value: Tensor, length: int) -> float:
    places = torch.arange(PADDED, device=key.device).clamp(max=length)
    given = query, key[:, places], value[:, places]
    with kernels.using(Kernels(padded=name)):
        return _error(attend_padded(*given, torch.tensor([length])), *given)


def _error(mixed: Tensor, *given: Tensor) -> float:
    query, key, value = (each.float().transpose(1, 2) for each in given)
    truth = (query @ key.mT * query.shape[-1] ** -0.5).softmax(dim=-1) @ value
    return float((mixed.transpose(1, 2) - truth).norm() / truth.norm())
