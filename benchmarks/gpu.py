"""The whole GPU's memory, by NVML, and a stand-in for a smaller GPU."""

import threading
from contextlib import suppress
from typing import Self

import psutil
import pynvml
import torch

from kinoray.accel.memory.fit import GIB

POLL_SECONDS = 0.01


class GpuMeter:
    """While entered, this process holds all but `gib` of the GPU, and watches what others take.

    On a `shared` GPU it holds nothing, and counts only its own descendants. Their allocators then
    never have to give a cache back, so the peak is no lower than on a GPU of that size.
    """

    def __init__(self, gib: float | None = None, shared: bool = False) -> None:
        self._gib, self._used = None if shared else gib, _descendants if shared else _used
        self.env = {"KINORAY_CARD_GIB": str(gib)} if gib else {}
        """For a server that is to plan with what is left."""
        self._held: torch.Tensor | None = None
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        if self._gib and torch.cuda.is_available():
            free = torch.cuda.mem_get_info()[0]
            spare = max(free - int(self._gib * GIB), 0)
            self._held = torch.empty(spare, dtype=torch.uint8, device="cuda")
        self._before = self._peak = self._used()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._held = None
        torch.cuda.empty_cache()

    def peak_gib(self) -> float:
        """Since the last call."""
        peak, self._peak = self._peak, self._before
        return (peak - self._before) / GIB

    def _watch(self) -> None:
        while not self._ended.wait(POLL_SECONDS):
            used = self._used()
            self._peak = max(self._peak, used)


def _used() -> int:
    return torch.cuda.device_memory_used() if torch.cuda.is_available() else 0


def _descendants() -> int:
    if not torch.cuda.is_available():
        return 0
    pynvml.nvmlInit()
    used = 0
    for each in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0)):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process() in psutil.Process(each.pid).parents():
                used += each.usedGpuMemory
    return used
