"""The three stages that every family implements.

A family's `stages` module has an `ENCODER`, a `DENOISER` and a `DECODER` class. Each loads only its
own parts, and makes one output at a time, unless it is a `StillDenoiser`. What one stage hands to
the next is a tensor or a frozen dataclass of the family's own; the engine moves its tensors off and
onto the device.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor, nn

from kinoray.accel import graphs
from kinoray.accel.compile import compile_blocks, kernel_folder, waking
from kinoray.accel.layout import Layout
from kinoray.accel.memory import fit
from kinoray.accel.parallel import mesh
from kinoray.accel.parallel.weights import spread
from kinoray.accel.quant import late_fp8
from kinoray.engine.adapters import Adapters
from kinoray.engine.inputs import Inputs
from kinoray.engine.sampling import Sampler
from kinoray.errors import LoadError
from kinoray.loading.loader import Loader
from kinoray.models import stills
from kinoray.models.request import Plan
from kinoray.models.spec import ModelSpec

__all__ = ["BLANK_TOKENS", "Clip", "Decoder", "Denoiser", "Encoder", "StillDenoiser"]

BATCH_GUIDANCE_TOKENS = 8192
"""Up to this many tokens one guidance branch leaves the GPU part idle, so both run together."""
BLANK_TOKENS = 7
"""A prompt length that is no other size in a block, so that the compiler ties it to none."""
QUOTED_CHARS = 24
STILL_BYTES = fit.GIB // 4
"""For each further still in a pass, beside its activations: its prompts' keys and values."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Clip:
    frames: Iterable[Tensor]
    """Successive runs of frames, each [3, frames, height, width] from -1 to 1. May be lazy."""
    audio: Tensor | None = None
    """[channels, samples] from -1 to 1."""
    sample_rate: int | None = None


class Stage(ABC):
    def __init__(self, spec: ModelSpec, loader: Loader) -> None:
        assert loader.memory, "a stage takes the loader that `Loader.for_stage` gives"
        self.spec = spec
        self.loader, self.device, self.dtype = loader, loader.device, loader.dtype
        self.memory = loader.memory
        self.techniques: set[str] = set()
        """What this stage does beyond the stock pipeline; reported on each job."""
        if self.device.type == "cuda":
            kernel_folder()

    def part(self, cls: Any, name: str, layout: Layout, dtype: torch.dtype | None = None) -> Any:
        """A shared network from its folder, or from the single file that stands in for that."""
        return self.loader.share(
            cls, self.spec.part(name), dtype, self.spec.files.get(name), layout
        )

    @abstractmethod
    def expect(self, plan: Plan) -> int:
        """Get ready for a call, and estimate the bytes that it will take beside the weights."""


class Encoder(Stage, ABC):
    def __init__(self, spec: ModelSpec, loader: Loader) -> None:
        super().__init__(spec, loader)
        self.warnings: list[str] = []
        """Of the call that is running, for its job."""

    def report_cut(self, text: str, tokens: int, limit: int) -> None:
        """Call for each text with its whole length in tokens, and the most that are read."""
        if tokens <= limit:
            return
        warning = (
            f"the text that starts `{text.strip()[:QUOTED_CHARS]}` has {tokens} tokens, and "
            f"{self.spec.name} read only {limit} of them"
        )
        if text == self.spec.defaults.negative_prompt:  # Only the operator can change that one.
            log.warning("%s", warning)
        else:
            self.warnings.append(warning)

    def expect(self, plan: Plan) -> int:
        return fit.ENCODING_BYTES

    @abstractmethod
    def encode(self, plan: Plan, pictures: Sequence[Image]) -> Any:
        """Conditioning from the prompts and the pictures, which come fitted to the plan's size.

        It is cached, so it must not depend on the fields in `kinoray.accel.prompts.UNREAD`.
        """


class Denoiser(Stage, ABC):
    pads_prompt: ClassVar[bool] = False
    """Whether it calls `attend_padded`, whose kernel is then checked as it loads."""

    def __init__(self, spec: ModelSpec, loader: Loader) -> None:
        super().__init__(spec, loader)
        self.adapters = Adapters(loader)
        self.fp8_switch = late_fp8.Switch()
        compiles = self.device.type == "cuda" if spec.speed.compile is None else spec.speed.compile
        self._compiler = waking() if compiles else None

    def expect(self, plan: Plan) -> int:
        return fit.denoising_bytes(plan, self.spec.grid, self.memory.token_bytes)

    def load(self, cls: Any, layout: Layout) -> Any:
        """The model's only transformer, quantised and placed as its settings say."""
        folder = self.spec.part("transformer")
        return self.loader.load_transformer(cls, folder, layout, *self.spec.transformer_files)

    @abstractmethod
    def denoise(self, plan: Plan, conditioning: Any, picture_latents: Any, sampler: Sampler) -> Any:
        """Latents for `Decoder.decode`. All noise and every step go through `sampler`."""

    @abstractmethod
    def blank(self, plan: Plan) -> tuple[Any, Any]:
        """Conditioning and picture latents of the right shapes, to warm up with no other stage."""

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype)

    def tune(self, network: nn.Module, layout: Layout, expert: str | None = None) -> None:
        """Apply the model's speed settings to a loaded transformer, and open it to adapters.

        The model's own adapters are merged first, while each weight is still whole.
        """
        self.adapters.register(network, layout, expert)
        if mesh.current:
            spread(network, layout, mesh.current)
        late_fp8.wire_if_wanted(network, layout, self.device, self.fp8_switch, self.spec.speed)
        if self._compiler:
            self._compiler.result()
            compile_blocks(network, layout, self.device, self.spec.speed.any_size)
            self.techniques.add("compile")

    def batches_guidance(self, tokens: int) -> bool:
        wanted = self.spec.speed.batch_guidance
        return tokens <= BATCH_GUIDANCE_TOKENS if wanted is None else wanted

    def recorder(self, plan: Plan, count: int) -> graphs.Recorder | None:
        """What captures the steps of `count` such outputs, if they are to be replayed."""
        return None


class StillDenoiser(Denoiser, ABC):
    """Makes several outputs in one pass, and runs its network through `sampler.graphs`."""

    @abstractmethod
    def denoise_together(
        self, plans: Sequence[Plan], conditionings: Sequence[Any], sampler: Sampler
    ) -> Tensor:
        """Latents with a row for each plan. The plans have one `kinoray.models.stills.likeness`."""

    def denoise(
        self, plan: Plan, conditioning: Any, picture_latents: None, sampler: Sampler
    ) -> Tensor:
        return self.denoise_together([plan], [conditioning], sampler)

    def expect(self, plan: Plan, count: int = 1) -> int:
        # A graph's pool holds a second set of activations, beside the allocator's cache.
        copies = count * (2 if self.recorder(plan, count) else 1)
        working = fit.denoising_bytes(plan, self.spec.grid, copies * self.memory.token_bytes)
        return working + (count - 1) * STILL_BYTES

    def tune(self, network: nn.Module, layout: Layout, expert: str | None = None) -> None:
        if self.spec.speed.cuda_graphs and (obstacle := self._against_graphs()):
            raise LoadError(f"`speed.cuda_graphs` cannot work {obstacle}; leave it out")
        super().tune(network, layout, expert)

    def recorder(self, plan: Plan, count: int) -> graphs.Recorder | None:
        wanted = stills.wants_graphs(self.spec, plan, count) and not self._against_graphs()
        return graphs.recorder_for(self.device) if wanted else None

    def _against_graphs(self) -> str | None:
        """What the settings alone do not show."""
        if graphs.recorder_for(self.device) is None:
            return "without a GPU"
        if self.memory.is_offloaded:
            return "with the `speed.offload` that this GPU needs"
        return None


class Decoder(Stage, ABC):
    bytes_per_pixel: ClassVar[int] = 0
    bytes_per_frame_pixel: ClassVar[int] = 0
    """An untiled decode's memory for each pixel of one frame, and for each of every frame."""

    def __init__(self, spec: ModelSpec, loader: Loader) -> None:
        super().__init__(spec, loader)
        self.tiled = bool(spec.speed.vae_tiling)

    def expect(self, plan: Plan) -> int:
        each = self.bytes_per_pixel + self.bytes_per_frame_pixel * plan.num_frames
        working = each * plan.width * plan.height * (2 if self.spec.speed.vae_float32 else 1)
        tiled = not fit.fits(self.memory.weight_bytes + working, self.memory.gpu)
        if self.spec.speed.vae_tiling is None and tiled != self.tiled:
            self.tiled = tiled
            self.techniques = {name for name in self.techniques if not name.startswith("vae_")}
            log.info(
                "%s: `vae_tiling` is %s, for about %.1f GiB at %dx%d",
                *(self.spec.name, tiled, working / fit.GIB, plan.width, plan.height),
            )
        return working

    @abstractmethod
    def encode(self, plan: Plan, pictures: Sequence[Image]) -> Any:
        """Latents of the pictures, for the denoiser. Called only when there are pictures."""

    def encode_inputs(self, plan: Plan, inputs: Inputs) -> Any:
        """The same for inputs of any role. A family whose spec `takes` some overrides this."""
        return self.encode(plan, inputs.keyframes())

    @abstractmethod
    def decode(self, plan: Plan, latents: Any) -> Clip: ...

    def set_tiling(self, vae: Any) -> None:
        """Call before each use: models with different settings may share one VAE."""
        if self.tiled:
            vae.enable_tiling()
            self.techniques.add("vae_tiling")
        else:
            vae.disable_tiling()

    def pixels(self, picture: Image, dtype: torch.dtype) -> Tensor:
        """[1, 3, 1, height, width] from -1 to 1."""
        levels = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8)
        levels = levels.view(picture.height, picture.width, 3).permute(2, 0, 1)
        return (levels / 255 * 2 - 1)[None, :, None].to(self.device, dtype).contiguous()
