"""Build `attention.cu` with NVRTC, which comes with torch, and launch it."""

import ctypes
import math
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from kinoray.accel.attention.hopper import BLOCK, ONES
from kinoray.accel.compile import kernel_folder

SHARED_BYTES = 227 * 1024
FOLDER = Path(__file__).parent
TYPES = {1: 0, 2: 1}
"""CUDA's numbers for unsigned integers of so many bytes."""
SWIZZLES = {64: 2, 128: 3}


@dataclass(frozen=True)
class Variant:
    size: int
    eight_bit: bool
    is_dense: bool
    fp8: bool = False

    # Only in dense attention do neighbouring blocks of queries want the same keys. Small heads are
    # bound by the softmax and gain from a third group; large ones gain from fetching half as much.
    @property
    def groups(self) -> int:
        return 3 if self.is_dense and self.size == 64 else 2

    @property
    def cluster(self) -> int:
        return 2 if self.is_dense and self.size == 128 else 1

    @property
    def stages(self) -> int:
        value_row = self.size + ONES if self.fp8 else 2 * self.size
        return min(SHARED_BYTES // (BLOCK * (self.size * (2 - self.eight_bit) + value_row)), 6)


class _Arguments(ctypes.Structure):
    """As `Arguments` in the kernel, which is padded to a multiple of 64 bytes."""

    _fields_ = [
        ("keys", ctypes.c_uint64 * 16),
        ("values", ctypes.c_uint64 * 16),
        ("pointers", ctypes.c_void_p * 6),
        ("strides", ctypes.c_int64 * 3),
        ("counts", ctypes.c_int32 * 14),
    ]


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    key_scales: Tensor | None,
    kept: Tensor | None = None,
    places: Tensor | None = None,
    value_scales: Tensor | None = None,
) -> None:
    """The four are [batch, tokens, heads, head size]. `ring.cuh` describes the others.

    With `value_scales`, the values are as `values.arrange` leaves them.
    """
    batch, tokens, heads, size = query.shape
    assert out.shape == query.shape and out.is_contiguous()
    count = tokens if places is None else len(places)
    variant = Variant(size, key_scales is not None, kept is None, value_scales is not None)
    function = _function(variant, query.device.index)
    memory = ctypes.create_string_buffer(2 * ctypes.sizeof(_Arguments))
    given = _Arguments.from_buffer(memory, -ctypes.addressof(memory) % 128)
    _describe(given.keys, key, BLOCK // variant.cluster)
    _describe(given.values, value, size + ONES if variant.fp8 else BLOCK // variant.cluster)
    tensors = query, out, key_scales, value_scales, kept, places
    given.pointers = tuple(None if each is None else each.data_ptr() for each in tensors)
    given.strides = query.stride()[:3]
    steps = math.ceil(key.shape[1] / BLOCK) if kept is None else kept.shape[-1]
    given.counts = tokens, count, key.shape[1], steps
    blocks = math.ceil(count / (64 * variant.groups * variant.cluster)) * variant.cluster
    grid, threads = (blocks, heads, batch), ((variant.groups + 1) * 128, 1, 1)
    stream = driver.CUstream(torch.cuda.current_stream(query.device).cuda_stream)
    pointers = (ctypes.c_void_p * 1)(ctypes.addressof(given))
    arguments = SHARED_BYTES, stream, ctypes.addressof(pointers), 0
    _checked(driver.cuLaunchKernel(function, *grid, *threads, *arguments))


def build(variant: Variant) -> tuple[bytes, str]:
    """The machine code and the compiler's report. This needs no GPU."""
    source = (FOLDER / "attention.cu").read_bytes()
    program = _checked(nvrtc.nvrtcCreateProgram(source, b"attention.cu", 0, [], []))
    defined = "size", "eight_bit", "fp8", "groups", "cluster", "stages"
    options = [f"-D{name.upper()}={getattr(variant, name):d}".encode() for name in defined]
    options += [b"--include-path=" + bytes(FOLDER)]
    options += [b"--gpu-architecture=sm_90a", b"--std=c++17", b"--ptxas-options=-v"]
    [failed] = nvrtc.nvrtcCompileProgram(program, len(options), options)
    report = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
    _checked(nvrtc.nvrtcGetProgramLog(program, report))
    if failed:
        raise RuntimeError(f"the attention kernel does not build: {report.decode()}")
    code = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, code))
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return code, report.decode()


def machine_code(variant: Variant) -> bytes:
    """Built once, and kept with the compiler's kernels for later processes."""
    sources = [*sorted(FOLDER.glob("*.cu*")), Path(__file__)]
    made_from = variant, nvrtc.nvrtcVersion(), [file.read_bytes() for file in sources]
    file = kernel_folder() / f"attention-{sha256(repr(made_from).encode()).hexdigest()}.cubin"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{uuid4()}")  # Other replicas may be building it too.
        partial.write_bytes(build(variant)[0])
        partial.replace(file)
    return file.read_bytes()


@cache
def _function(variant: Variant, device: int) -> Any:
    """A module belongs to the context of the device that is current."""
    module = _checked(driver.cuModuleLoadData(machine_code(variant)))
    function = _checked(driver.cuModuleGetFunction(module, b"kinoray_attention"))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, SHARED_BYTES))
    return function


def _describe(into: Any, tensor: Tensor, rows: int) -> None:
    """Write a tensor map, for boxes of `rows` tokens of one head and at most 128 bytes across."""
    (batch, count, heads, size), each = tensor.shape, tensor.itemsize
    across = min(size * each, 128)
    status = _library().cuTensorMapEncodeTiled(
        into,
        TYPES[each],
        4,
        ctypes.c_void_p(tensor.data_ptr()),
        (ctypes.c_uint64 * 4)(size, count, heads, batch),
        (ctypes.c_uint64 * 3)(*(tensor.stride(dim) * each for dim in (1, 2, 0))),
        (ctypes.c_uint32 * 4)(across // each, rows, 1, 1),
        (ctypes.c_uint32 * 4)(1, 1, 1, 1),
        0,  # not interleaved
        SWIZZLES[across],
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        0,  # zeros outside the tensor
    )
    _checked((driver.CUresult(status),))


@cache
def _library() -> ctypes.CDLL:
    """A tensor map must start at a multiple of 64 bytes, which those of the bindings need not."""
    return ctypes.CDLL("libcuda.so.1")


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise RuntimeError(f"CUDA failed with {status!r}")
    return values[0] if values else None
