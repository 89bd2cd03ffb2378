"""An adapter's changes, cut to fit one tensor each and ready to be added to its values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kinoray.accel.lora.file import Change


@dataclass(frozen=True)
class Window:
    """The part of a stored matrix that is one layer's, or one rank's share of that."""

    rows: slice
    columns: slice
    swapped: bool = False

    def rows_of(self, matrix: Tensor) -> Tensor:
        return (matrix.roll(len(matrix) // 2, 0) if self.swapped else matrix)[self.rows]

    def of(self, matrix: Tensor) -> Tensor:
        return self.rows_of(matrix)[:, self.columns]


@dataclass(frozen=True, eq=False)
class Patch:
    change: Change
    strength: float = 1.0
    window: Window | None = None
    """Of a product of two matrices, which cannot be cut until it is made."""
    gain: Tensor | None = None
    """DoRA's factor for each row or for each column of the sum."""

    @classmethod
    def cut(cls, change: Change, strength: float, window: Window, gain: Tensor | None) -> "Patch":
        """`change` is for a whole stored matrix, and has that matrix's rows."""
        change = replace(change, magnitude=None)
        if gain is not None:
            gain = gain[:, window.columns] if len(gain) == 1 else window.rows_of(gain)
        if change.second:
            return cls(change, strength, window, gain)
        if change.down is None:
            return cls(replace(change, up=window.of(change.up)), strength, None, gain)
        up, down = window.rows_of(change.up.flatten(1)), change.down.flatten(1)[:, window.columns]
        return cls(replace(change, up=up, down=down), strength, None, gain)

    @property
    def factors(self) -> tuple[Tensor, Tensor, float] | None:
        """`up`, `down` and their scale, if that product is all that it adds."""
        change = self.change
        if change.down is None or change.second or self.gain is not None:
            return None
        return change.up, change.down, change.scale * self.strength

    @property
    def tensors(self) -> list[Tensor]:
        return self.change.tensors + ([] if self.gain is None else [self.gain])

    def to(self, device: torch.device, dtype: torch.dtype) -> "Patch":
        """With tensors of its own, which are no views of the file."""

        def moved(tensor: Tensor | None) -> Tensor | None:
            if tensor is None:
                return None
            tensor = tensor.to(device, copy=True, non_blocking=tensor.is_cpu)
            return tensor.to(dtype) if self.factors else tensor

        change, second = self.change, self.change.second
        tensors = {"up": moved(change.up), "down": moved(change.down)}
        others = {"second": tuple(map(moved, second))} if second else {}
        return replace(self, change=replace(change, **tensors, **others))  # type: ignore[arg-type]

    def add_to(self, matrix: Tensor) -> None:
        if factors := self.factors:
            up, down, scale = factors
            matrix.addmm_(up.to(matrix), down.to(matrix), alpha=scale)
            return
        delta = self.change.delta(matrix.device)
        if self.window:
            delta = self.window.of(delta)
        if self.gain is not None:
            delta = (delta + matrix).mul_(self.gain.to(matrix.device)).sub_(matrix)
        matrix.add_(delta.view(matrix.shape), alpha=self.strength)


def joined(patches: Sequence[Patch]) -> list[Patch]:
    """Several plain LoRAs as one of their ranks together: one pass, and one rounding."""
    factors = [each for patch in patches if (each := patch.factors)]
    if len(factors) < max(len(patches), 2):
        return list(patches)
    up = torch.cat([up * scale for up, _, scale in factors], dim=1)
    return [Patch(Change(patches[0].change.target, up, torch.cat([each[1] for each in factors])))]


def patched(values: Tensor, patches: Sequence[Patch]) -> Tensor:
    """Changes a contiguous tensor of any shape in place."""
    for patch in patches:
        patch.add_to(values.view(values.shape[:1].numel(), -1))
    return values


_TICKETS = count()
_BESIDE: WeakValueDictionary[int, "Beside"] = WeakValueDictionary()


class Beside:
    """The patches of a layer that widens a quantised weight for each use, and adds them then.

    That happens inside a compiled block. There the patches are behind an operator that is opaque to
    the compiler and is told the layer by a tensor, so one graph serves all layers and adapters.
    """

    def __init__(self) -> None:
        self.own: list[Patch] = []
        """Of the model's adapters."""
        self.lent: list[Patch] = []
        """Of the request's."""
        _BESIDE[number := next(_TICKETS)] = self
        self.ticket = torch.tensor([number], device="cpu")

    def add_to(self, weight: Tensor) -> Tensor:
        _adapt(weight, self.ticket)
        return weight


@torch.library.custom_op("kinoray::adapt", mutates_args=("weight",))
def _adapt(weight: Tensor, ticket: Tensor) -> None:
    beside = _BESIDE[int(ticket)]
    for patch in (*beside.own, *beside.lent):
        patch.add_to(weight)
