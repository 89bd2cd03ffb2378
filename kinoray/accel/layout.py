"""What a family tells `accel` about a transformer."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from kinoray.names import Renaming


@dataclass(frozen=True, kw_only=True)
class Layout:
    blocks: tuple[str, ...]
    """Dotted paths of the lists that hold the repeated blocks."""
    outside_forward: tuple[str, ...] = ()
    """Linear layers of a block that are called once per request, and not by its `forward`."""
    original_names: tuple[Renaming, ...] = ()
    """Other spellings of the layers, as adapters use them. Layers that get one name are a fused
    layer there, stacked in the network's order."""
    swapped_halves: tuple[str, ...] = ()
    """Layers whose two halves of outputs diffusers stores the other way round."""
    unadapted: tuple[str, ...] = ()
    """Layers outside the transformer that adapters carry, and that their makers never apply."""
    foreign: tuple[str, ...] = ()
    """What single files hold beside the transformer, for parts that are loaded from elsewhere."""
    full_precision: tuple[str, ...] = ()
    """Layers of a block that FP8 leaves alone."""
    few_tokens: tuple[str, ...] = ()
    """Layers of a block that only text or sound passes, too little to repay quantising a weight."""

    def each_block(self, network: nn.Module) -> Iterator[nn.Module]:
        for path in self.blocks:
            yield from network.get_submodule(path).children()


def is_among(name: str, paths: tuple[str, ...]) -> bool:
    """Whether a dotted name is one of `paths`, or lies inside one."""
    return any(f"{name}.".startswith(f"{path}.") for path in paths)
