"""How a model is run: the `speed` settings and their presets."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from kinoray.errors import Refusal
from kinoray.models.request import Plan, Preset, Quality, Strict

__all__ = ["Speed"]

PRESETS: tuple[Preset, ...] = "exact", "fast", "turbo"
"""Each approximates more than the one before it."""
Attention = Literal["auto", "torch", "hopper", "triton", "flash", "flash3", "sage"]
Offload = Literal["none", "model", "layers"]
FP8_WITH_GGUF = "`speed.fp8` and GGUF weights do not go together: GGUF is quantised already"
LATE_FP8_WITH = (
    "`speed.fp8_after`, which `fast` and `turbo` set, needs 16-bit weights, and {} has none; "
    "set `speed.fp8_after` to null"
)


class Skipping(Strict):
    """The limits of a cache."""

    warmup_steps: int = Field(1, ge=1)
    """How many of the first steps run whole."""
    max_skips: int | None = Field(None, ge=1)
    """The most steps that are skipped in a row."""


class StepCache(Skipping):
    """The threshold and the coefficients come from `kinoray calibrate`."""

    threshold: float = Field(gt=0)
    """Steps are skipped while their predicted change adds up to less than this."""
    coefficients: tuple[float, ...] = Field(min_length=1)
    """The polynomial that predicts the output's change from that of the timestep's embedding,
    highest power first."""


class BlockCache(Skipping):
    threshold: float = Field(gt=0)
    """The later blocks are skipped when what the first ones add has changed by less than this."""
    first_blocks: int = Field(1, ge=1)
    """How many blocks run in every step."""


class ForecastCache(Strict):
    warmup: float = Field(0.25, ge=0, lt=1)
    """The share of the steps, from the first, that all run. They lay out the scene."""
    max_skips: int = Field(3, ge=1)
    """The most steps that are skipped in a row."""
    threshold: float | None = Field(0.06, gt=0)
    """A step is skipped only if the output is expected to have moved by at most this share since
    the last one that ran. Without it, every step is skipped that may be."""
    mask: tuple[Literal[0, 1], ...] | None = Field(None, min_length=1)
    """1 for each step that runs and 0 for each that is skipped, in place of the three above. It is
    stretched to the request's number of steps."""

    @model_validator(mode="after")
    def _mask_alone(self) -> Self:
        if self.mask and any(
            v != type(self).model_fields[k].default for k, v in self if k != "mask"
        ):
            raise ValueError("`mask` says which steps run, so leave out the other options")
        return self


class SparseAttention(Strict):
    density: float = Field(ge=0.3, le=1)
    """The share of the video's blocks of keys that each block of queries keeps."""
    dense_steps: float = Field(gt=0, lt=1)
    """The share of the steps, from the first, that stay dense. They lay out the scene."""
    dense_layers: int = Field(1, ge=0)
    """How many of the transformer's first layers stay dense in every step."""


FAST = {
    "int8_attention_after": 0,
    "fp8_attention_after": 0,
    "fp8_after": 0.4,
    "sparse_attention": SparseAttention(density=0.3, dense_steps=0.65),
}
"""Chosen by their drift on `demo`: see docs/performance.md."""
TURBO = FAST | {"forecast_cache": ForecastCache(), "few_steps": 12}
LATE = {"fp8_after", "sparse_attention"}
"""What `turbo` leaves out while it forecasts. They act on the steps that it mostly skips, and on
`demo` either drifts more than cutting the steps would."""
FILLED: dict[Preset, dict[str, Any]] = {"exact": {}, "fast": FAST, "turbo": TURBO}
CACHES = "step_cache", "block_cache", "forecast_cache"
EIGHT_BITS = "fp8_after", "int8_attention_after", "fp8_attention_after"
APPROXIMATIONS = (*CACHES, "sparse_attention", *EIGHT_BITS)
"""The options that a request's preset and `quality` decide on."""

STEP_CACHES = {
    # ali-vilab/TeaCache at 7c10efc, for the model that each of these was tuned from. Only a fit to
    # the very tensor that a family gives `Cache.run` as `time` carries over.
    "anisora-v1": StepCache(  # CogVideoX-5b-I2V
        threshold=0.2,
        coefficients=(-1538.80483, 843.202495, -134.363087, 7.97131516, -0.0523162339),
    ),
    "anisora-v2": StepCache(  # Wan2.1 I2V 14B 480P, with `use_ret_steps`
        threshold=0.2,
        coefficients=(257151.496, -35422.9917, 1402.86849, -13.5890334, 0.132517977),
        warmup_steps=5,
    ),
}
BLOCK_CACHE = BlockCache(threshold=0.08, first_blocks=8, warmup_steps=8)
"""The defaults of `DBCacheConfig` in vipshop/cache-dit at f86744a, which serve all its models."""


def exact_steps(share: float, count: int) -> int:
    """How many of `count` steps come before an approximation that waits for `share` of them."""
    return max(int(share * count), 1)


class Speed(Strict):
    """How a model is run."""

    preset: Preset = Field(
        "exact",
        description="`exact` differs from diffusers by rounding only, `fast` approximates, and "
        "`turbo` also skips steps",
    )
    presets: tuple[Preset, ...] | None = Field(
        None,
        description="The presets that a request may choose, beside `exact` and the model's own "
        "(default: those that approximate less than its own)",
    )
    compile: bool | None = Field(
        None, description="Compile the transformer's blocks (default: on a GPU)"
    )
    any_size: bool = Field(True, description="Compile for every size at once, not for the first")
    attention: Attention = Field(
        "auto", description="The attention kernel (default: the best that this GPU can run)"
    )
    batch_guidance: bool | None = Field(
        None, description="Run both guidance branches in one pass (default: for small shapes)"
    )
    step_cache: StepCache | None = Field(
        None,
        description="Skip steps that change little (JSON from `kinoray calibrate`)",
    )
    block_cache: BlockCache | None = Field(
        None,
        description="Skip blocks that change little (JSON from `kinoray calibrate`)",
    )
    published_cache: Literal["step", "block"] | None = Field(
        None, description="Use that cache with the values that its authors give for the model"
    )
    forecast_cache: ForecastCache | None = Field(
        None,
        description="Skip steps and forecast their work, with no calibration (JSON with "
        "`warmup`, `max_skips` and `threshold`, or with `mask`)",
    )
    few_steps: int | None = Field(
        None,
        ge=1,
        description="A request with at most this many steps forecasts none, and uses 8 bits "
        "from its first step",
    )
    sparse_attention: SparseAttention | None = Field(
        None, description="Leave out weak blocks of attention (JSON with `density`, `dense_steps`)"
    )
    fp8: bool = Field(False, description="Hold and multiply the blocks' weights in 8-bit floats")
    fp8_after: float | None = Field(
        None, gt=0, lt=1, description="Multiply in 8-bit floats after this share of the steps"
    )
    fp8_except: tuple[str, ...] = Field(
        (), description="Layers that `fp8` and `fp8_after` leave in 16 bits (a JSON list of names)"
    )
    int8_attention_after: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="Score attention in 8-bit integers after this share of the steps",
    )
    fp8_attention_after: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="Where attention is scored in 8 bits, also mix its values in 8-bit floats "
        "after this share of the steps",
    )
    cuda_graphs: bool | None = Field(
        None, description="Replay a still's steps as CUDA graphs (default: for small shapes)"
    )
    batch_requests: int | None = Field(
        None, ge=1, description="Batch at most this many stills (default: by their size)"
    )
    offload: Offload | None = Field(
        None, description="Keep weights in host memory until used (default: if the GPU needs it)"
    )
    vae_tiling: bool | None = Field(
        None, description="Encode and decode in tiles (default: if the GPU needs it)"
    )
    vae_float32: bool = Field(False, description="Encode and decode in 32-bit floats on a GPU too")
    prompt_cache: bool = Field(True, description="Reuse the encoders' work for a repeated prompt")
    trace: bool = Field(False, description="Write a profiler trace of each stage's call")

    @model_validator(mode="after")
    def _fill_in_preset(self) -> Self:
        """What is filled in still counts as unset, so that another preset can replace it."""
        chosen = self.model_fields_set | ({"fp8_after"} if self.fp8 else set())
        if self.step_cache or self.block_cache or self.published_cache:
            if self.forecast_cache:
                raise ValueError("`forecast_cache` does not go with another cache; choose one")
            chosen |= {"forecast_cache"}
        filled = FILLED[self.preset]
        vars(self).update({name: filled[name] for name in filled.keys() - chosen})
        if self.int8_attention_after is None and self.fp8_attention_after is not None:
            if "fp8_attention_after" in chosen:
                raise ValueError("`fp8_attention_after` needs `int8_attention_after`; set that too")
            vars(self)["fp8_attention_after"] = None
        return self

    @property
    def caches(self) -> list[str]:
        """The names of those that are on."""
        return [name for name in CACHES if getattr(self, name)]

    def under(self, preset: Preset | None) -> "Speed":
        """The settings of a request with this preset, which leaves out what goes beyond it."""
        if preset is None:
            return self
        beyond = {"exact": APPROXIMATIONS, "fast": CACHES, "turbo": ()}[preset]
        beyond += ("published_cache", "few_steps") if beyond else ()
        kept = {name: getattr(self, name) for name in self.model_fields_set - set(beyond)}
        return Speed(**kept | {"preset": preset})

    def of(self, plan: Plan) -> "Speed":
        """The settings that a plan runs with."""
        speed = self.under("exact" if plan.quality == "lossless" else plan.preset)
        if speed.is_few(plan):
            return speed.model_copy(update={"forecast_cache": None})
        if speed.forecast_cache and speed.preset == "turbo":
            return speed.model_copy(update=dict.fromkeys(LATE - speed.model_fields_set))
        return speed

    def is_few(self, plan: Plan) -> bool:
        return plan.num_inference_steps <= (self.few_steps or 0)

    def served(self) -> list["Speed"]:
        """The model's own settings, and those of every other preset that a request may choose."""
        return [self, *(self.under(each) for each in self.allowed if each != self.preset)]

    @property
    def allowed(self) -> tuple[Preset, ...]:
        """The presets that a request may choose."""
        listed = PRESETS[: PRESETS.index(self.preset)] if self.presets is None else self.presets
        return tuple(each for each in PRESETS if each in ("exact", self.preset, *listed))

    def preset_for(
        self, asked: Preset | None, quality: Quality | None, warnings: list[str]
    ) -> Preset | None:
        """The preset of a request's plan. `None` stands for the model's own settings."""
        choices = ", ".join(self.allowed)
        if asked and asked not in self.allowed:
            raise Refusal(
                f"this model is not served with the preset `{asked}`; choose from {choices}, or "
                "have the operator add it to `speed.presets`",
                param="preset",
            )
        if quality == "lossless" and asked not in (None, "exact"):
            raise Refusal(
                f"`quality=lossless` rules out the preset `{asked}`; leave out one of them",
                param="preset",
            )
        if quality == "high":
            if asked is None and "fast" in self.allowed:
                asked = "fast"
            elif (asked or self.preset) == "turbo":  # `exact` is at least as good as was asked.
                warnings.append(
                    "`quality=high` stands for the preset `fast`, but this job runs with "
                    f"`{asked or self.preset}`; the model is served with {choices}"
                )
        approximates = any(getattr(self, name) is not None for name in APPROXIMATIONS)
        return None if asked == self.preset and not (asked == "exact" and approximates) else asked

    def with_published_cache(self, model: str) -> Self:
        """`model` is a name in the catalog."""
        if (kind := self.published_cache) is None:
            return self
        if getattr(self, f"{kind}_cache"):
            raise Refusal(
                f"`speed.published_cache` fills in `speed.{kind}_cache`; give one of them"
            )
        if kind == "step" and model not in STEP_CACHES:
            raise Refusal(
                f"`speed.published_cache: step` has values only for {', '.join(STEP_CACHES)}; use "
                "`block`, `preset: turbo` or `kinoray calibrate`"
            )
        values = STEP_CACHES[model] if kind == "step" else BLOCK_CACHE
        return self.model_copy(update={f"{kind}_cache": values})
