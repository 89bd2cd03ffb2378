"""The device that a process computes on, and the networks that it has loaded."""

from copy import copy
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import nn

from kinoray.accel.arbiter import Card
from kinoray.accel.fit import find_card
from kinoray.accel.fp8 import use_fp8
from kinoray.accel.layout import Layout
from kinoray.accel.resident import Resident
from kinoray.accel.tenant import Holdings, Tenant
from kinoray.checkpoint import SEEDED, Checkpoint
from kinoray.errors import LoadError
from kinoray.fetch import Fetcher
from kinoray.source import Source
from kinoray.spec import FP8_WITH_GGUF, LATE_FP8_WITH, ModelSpec
from kinoray.weights import Match, load_pretrained, skeleton_of


class Runtime:
    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card | None = None) -> None:
        self.device = device
        self.dtype = dtype
        fetcher = Fetcher()
        self.locate = fetcher.locate
        self.revision = fetcher.revision
        self.tenant: Tenant | None = None
        card = card or find_card(device)
        self._holdings = Holdings(card, device) if card else None
        # Held weakly, so that a stage which fails half way through loading leaves nothing behind.
        self._shared: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
        self._residents: WeakKeyDictionary[nn.Module, Resident] = WeakKeyDictionary()

    @classmethod
    def detect(cls) -> "Runtime":
        if torch.cuda.is_available():
            return cls(torch.device("cuda", torch.cuda.current_device()), torch.bfloat16)
        return cls(torch.device("cpu"), torch.float32)

    def for_stage(self, spec: ModelSpec, role: str) -> tuple["Runtime", Tenant]:
        """A view that loads as the model's settings say, and counts what it loads to one tenant."""
        view = copy(self)
        tenant = view.tenant = Tenant(spec, role, self.device, self._holdings)
        return view, tenant

    def load(self, cls: Any, source: Source, dtype: torch.dtype | None = None) -> Any:
        """A network of the caller's own, which it may compile or adapt."""
        folder, dtype = self.locate(source), dtype or self.dtype
        network = skeleton_of(cls, folder)
        if not hasattr(cls, "config_class") or any(folder.glob(f"*{SEEDED}")):
            return self.fill(Match(network, Checkpoint(folder)), dtype=dtype)
        resident = self._admit(network, None, dtype)
        device = torch.device("cpu") if resident.streamer else self.device
        network = load_pretrained(cls, folder, device, dtype)
        resident.adopt(network)
        return self._keep(network, resident)

    def load_transformer(
        self, cls: Any, folder: Source, layout: Layout, file: Source | None = None
    ) -> Any:
        """From its diffusers folder, or with only the configuration from there, from a file."""
        if file is None:
            path = self.locate(folder)
            return self.fill(Match(skeleton_of(cls, path), Checkpoint(path)), layout)
        network = skeleton_of(cls, self.locate(folder / "config.json").parent)
        return self.fill(
            Match.in_any_spelling(network, Checkpoint(self.locate(file)), layout), layout
        )

    def fill(
        self, match: Match, layout: Layout | None = None, dtype: torch.dtype | None = None
    ) -> Any:
        """Load a skeleton, each tensor going to its last form and place before the next is read.

        Only a transformer comes with a layout.
        """
        network, dtype = match.network, dtype or self.dtype
        if layout and self.tenant and self.tenant.spec.speed.fp8:
            if match.checkpoint.gguf:
                raise LoadError(FP8_WITH_GGUF)
            use_fp8(network, layout, self.device)
        elif layout:
            if match.checkpoint.gguf and self.tenant and self.tenant.spec.speed.fp8_after:
                raise LoadError(LATE_FP8_WITH.format("GGUF"))
            match.keep_packed(layout)
        resident = self._admit(network, layout, dtype)
        for name, tensor in match.read(self.device, dtype):
            resident.put(name, tensor)
        if hasattr(network, "config_class"):
            network.tie_weights()
        return self._keep(network, resident)

    def share(self, cls: Any, source: Source, dtype: torch.dtype | None = None) -> Any:
        """A network that every model naming the same weights, and the same offload, uses."""
        tenant = self.tenant
        offload = tenant.spec.speed.offload if tenant and tenant.role == "encoder" else None
        key = cls, source, dtype or self.dtype, bool(tenant), offload
        if (network := self._shared.get(key)) is None:
            network = self._shared[key] = self.load(cls, source, dtype)
        elif tenant:
            tenant.keep(network, self._residents[network])
        return network

    def read(self, cls: Any, source: Source) -> Any:
        """A part without weights: a tokenizer, a picture processor or a scheduler."""
        folder: Path = self.locate(source)
        return cls.from_pretrained(folder, local_files_only=True)

    def _admit(self, skeleton: nn.Module, layout: Layout | None, dtype: torch.dtype) -> Resident:
        if self.tenant:
            return self.tenant.admit(skeleton, layout, dtype)
        return Resident(skeleton, Layout(blocks=()), self.device, dtype)

    def _keep(self, network: nn.Module, resident: Resident) -> Any:
        network.eval().requires_grad_(False)
        resident.settle()
        if self.tenant:
            self._residents[network] = resident
            self.tenant.keep(network, resident)
        return network
