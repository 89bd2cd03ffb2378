"""The published Anima checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pydantic import Field

from kinoray.grid import Grid
from kinoray.request import Plan, Strict
from kinoray.source import Source
from kinoray.spec import Defaults, TwinSize
from kinoray.stills import StillSpec

FILE = Source("circlestone-labs/Anima", "split_files/diffusion_models/anima-base-v1.0.safetensors")
COMPONENTS = Source("circlestone-labs/Anima-Base-v1.0-Diffusers")
SHARED_PARTS = ("text_encoder", "tokenizer", "t5_tokenizer", "scheduler", "vae")
PADDED_TOKENS = 512
"""The conditioner pads a shorter prompt to this length."""


class AnimaOptions(Strict):
    max_sequence_length: int = Field(
        default=512, ge=1, le=4096, description="Prompt tokens that are read"
    )


@dataclass(frozen=True, kw_only=True)
class AnimaSpec(StillSpec):
    components: Source = COMPONENTS
    """What a single file borrows its other parts from, unless `components_path` is set."""

    def part(self, name: str) -> Source:
        if name not in self.shared and _is_file(self.weights):
            return self.components / name
        return super().part(name)

    def sources(self) -> tuple[Source, ...]:
        return *map(self.part, SHARED_PARTS), *(self.transformer_files or [self.weights])

    def can_share(self, plan: Plan) -> bool:
        return plan.extra_params["max_sequence_length"] <= PADDED_TOKENS

    def twin(self, size: TwinSize) -> Self:
        twin = super().twin(size)
        return replace(twin, components=twin.shared["vae"])


def _is_file(source: Source) -> bool:
    """Only weights that this machine cannot see are judged by their ending."""
    path = Path(source.repo, source.path)
    if source.is_local and path.expanduser().exists():
        return path.expanduser().is_file()
    return path.suffix == ".safetensors"


MODELS = (
    AnimaSpec(
        name="anima",
        family="anima",
        licence="CircleStone Labs Non-Commercial License",
        tasks=("t2i",),
        weights=FILE,
        shared=dict.fromkeys(SHARED_PARTS, COMPONENTS),
        aliases=(FILE.repo, COMPONENTS.repo),
        defaults=Defaults(
            width=1024, height=1024, num_inference_steps=50, guidance_scale=4, flow_shift=3
        ),
        grid=Grid(pixels=16, max_side=2048, max_frames=1),  # the rotary table has 128 positions
        heads=16,
        options=AnimaOptions(),
    ),
)
