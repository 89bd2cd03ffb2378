"""Wan: read the prompt; follow the flow, changing expert as the noise falls; decode."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import pad
from transformers import (
    AutoTokenizer,
    CLIPImageProcessor,
    CLIPVisionModelWithProjection,
    UMT5EncoderModel,
)

from kinoray.accel.attention.tiling import Video
from kinoray.accel.parallel.tiles import decode_tiles
from kinoray.engine.inputs import Inputs
from kinoray.engine.sampling import Sampler, guide
from kinoray.engine.stages import BLANK_TOKENS, Clip, Decoder, Denoiser, Encoder
from kinoray.errors import LoadError
from kinoray.families.wan import transformer, vace, vae
from kinoray.families.wan.solver import Solver
from kinoray.families.wan.spec import WanSpec
from kinoray.families.wan.weights import CLIP, UMT5, load_transformer
from kinoray.loading.loader import Loader
from kinoray.loading.wan_vae_names import WAN_VAE
from kinoray.models.request import Plan
from kinoray.models.source import Source

CONTROL_COPIES = 2
"""Of the tokens, which VACE holds while a block runs: its own stream, and what that adds."""


@dataclass(frozen=True)
class Conditioning:
    prompts: tuple[Tensor, ...]
    """[tokens, width] from UMT5: the prompt and, under guidance, the negative prompt."""
    picture: Tensor | None
    """[1, tokens, width] from CLIP."""


@dataclass(frozen=True)
class Edit:
    clip: Tensor
    """The latents that the noise is added to."""
    guides: Tensor | None
    """What the denoiser would be given without the clip."""


def _texts(plan: Plan) -> list[str]:
    guided = max(plan.guidance_scale, plan.guidance_scale_2 or 0) > 1
    return [plan.prompt, plan.negative_prompt] if guided else [plan.prompt]


def _references(plan: Plan) -> int:
    """VACE puts a latent frame for each before the clip's."""
    return sum(each.role == "reference" for each in plan.inputs)


class WanEncoder(Encoder):
    spec: WanSpec

    def __init__(self, spec: WanSpec, loader: Loader) -> None:
        super().__init__(spec, loader)
        self.tokenizer = loader.read(AutoTokenizer, spec.part("tokenizer"))
        self.umt5 = self.part(UMT5EncoderModel, "text_encoder", UMT5)
        # transformers only warns when the two differ, and the model then ignores every prompt.
        if not torch.equal(self.umt5.encoder.embed_tokens.weight, self.umt5.shared.weight):
            raise LoadError(
                f"encoder.embed_tokens.weight in {spec.part('text_encoder')} is not tied to "
                "shared.weight"
            )
        if spec.uses_clip:
            self.processor = loader.read(CLIPImageProcessor, spec.part("image_processor"))
            self.clip = self.part(CLIPVisionModelWithProjection, "image_encoder", CLIP)

    def encode(self, plan: Plan, pictures: Sequence[Image]) -> Conditioning:
        prompts = tuple(self._text(text) for text in _texts(plan))
        if not self.spec.uses_clip:
            return Conditioning(prompts, None)
        earliest = pictures[plan.positions.index(min(plan.positions))]
        return Conditioning(prompts, self._picture(earliest))

    def _text(self, prompt: str) -> Tensor:
        text, limit = prompt_clean(prompt), self.spec.text_tokens
        self.report_cut(prompt, len(self.tokenizer.encode(text, verbose=False)), limit)
        ids = self.tokenizer(text, truncation=True, max_length=limit, return_tensors="pt").input_ids
        return self.umt5(ids.to(self.device)).last_hidden_state[0]

    def _picture(self, picture: Image) -> Tensor:
        pixels = self.processor(images=picture, return_tensors="pt").pixel_values
        pixels = pixels.to(self.device, self.dtype)
        return self.clip(pixel_values=pixels, output_hidden_states=True).hidden_states[-2]


class WanDenoiser(Denoiser):
    spec: WanSpec
    pads_prompt = True

    def __init__(self, spec: WanSpec, loader: Loader) -> None:
        super().__init__(spec, loader)
        self.experts = [self._load(source) for source in spec.expert_sources()]
        """The only transformer, or the one for high noise and the one for low."""
        names = ["high", "low"] if len(self.experts) == 2 else [None]
        for network, name in zip(self.experts, names, strict=True):
            transformer.prepare(network)
            self.tune(network, transformer.LAYOUT, expert=name)
        self.techniques.add("cached_context")

    def _load(self, source: Source) -> Any:
        spec = self.spec
        network = load_transformer(self.loader, source, transformer.LAYOUT, spec.heads)
        config = network.config
        masked = "i2v" in spec.tasks and not (spec.pins_picture or spec.is_vace)
        for feature, expected, found in (
            ("CLIP features", spec.uses_clip, config.image_dim is not None),
            ("masked pictures", masked, config.in_channels > config.out_channels),
            ("VACE controls", spec.is_vace, "vace_layers" in config),
        ):
            if found != expected:
                raise LoadError(
                    f"{source} takes {'' if found else 'no '}{feature}, unlike this catalog "
                    "entry; give the model that it was tuned from as `base`"
                )
        return network

    def denoise(
        self,
        plan: Plan,
        conditioning: Conditioning,
        picture_latents: Tensor | Edit | None,
        sampler: Sampler,
    ) -> Tensor:
        spec, config = self.spec, self.experts[0].config
        edit = picture_latents if isinstance(picture_latents, Edit) else None
        guides: Any = edit.guides if edit else picture_latents
        control, guides = (guides, None) if spec.is_vace else (None, guides)
        frames, height, width = self._size(plan)
        rows, columns = height // config.patch_size[-1], width // config.patch_size[-1]
        latents = sampler.noise((1, config.out_channels, frames, height, width), torch.float32)

        solver = Solver(plan, spec.timesteps, sampler.noise)
        pinned, beside = (guides, None) if spec.pins_picture else (None, guides)
        if edit:
            latents = edit.clip.lerp(latents, float(solver.sigmas[plan.first_step]))

        @cache  # Not before the first step, since a resumed job keeps its checkpoint's schedule.
        def times() -> Tensor:
            each = solver.timesteps[:, None].float().to(latents.device, non_blocking=True)
            # A pinned first frame has no noise.
            return each if pinned is None else pad(each.expand(-1, frames - 1), (1, 0))

        def pin(latents: Tensor) -> Tensor:
            return latents if pinned is None else torch.cat([pinned, latents[:, :, 1:]], dim=2)

        # The high-noise expert lays out the scene. Below the boundary the other adds the detail.
        boundary = (plan.boundary_ratio or 0) * solver.horizon
        scales = [plan.guidance_scale, plan.guidance_scale_2 or 0]
        batched = self.batches_guidance(frames * rows * columns)
        bound: dict[int, transformer.Velocity] = {}

        def bind(expert: int, latents: Tensor) -> transformer.Velocity:
            prompts = self._prompts(conditioning, scales[expert])
            given = self.experts[expert], *prompts, latents, batched, sampler.cache, expert
            lengths = [len(each) for each in conditioning.prompts[: len(prompts[0])]]
            if control is None:
                return transformer.Velocity(*given, lengths=lengths)
            scale = 1 if plan.conditioning_scale is None else plan.conditioning_scale
            return transformer.Velocity(*given, control.to(self.dtype), scale, lengths)

        def step(index: int, latents: Tensor) -> Tensor:
            expert = int(solver.timesteps[index] < boundary)
            if expert not in bound:
                bound.clear()  # one expert's keys and values at a time
                bound[expert] = bind(expert, latents)
            inputs = pin(latents) if beside is None else torch.cat([latents, beside], dim=1)
            given = inputs.to(self.dtype), times()[index]
            flow = sampler.predict(bound[expert], *given, expert=expert).float()
            if len(flow) == 2:
                flow = guide(flow[:1], flow[1:], scales[expert])
            return solver.step(index, flow, latents)

        video, first = Video((frames, rows, columns)), _references(plan)
        middle = (first + frames) // 2
        latents = sampler.run(
            latents, step, [solver], lambda x: x[0, :, middle], video, plan.first_step
        )
        return pin(latents)[:, :, first:].contiguous()

    def expect(self, plan: Plan) -> int:
        if not self.spec.is_vace:
            return super().expect(plan)
        longer = plan.num_frames + _references(plan) * self.spec.frames_per_latent
        tokens = math.prod(self._size(plan)) // 4
        controls = CONTROL_COPIES * tokens * self.memory.token_bytes
        return super().expect(plan.model_copy(update={"num_frames": longer})) + controls

    def blank(self, plan: Plan) -> tuple[Conditioning, Tensor | None]:
        config, (frames, *size) = self.experts[0].config, self._size(plan)
        prompts = tuple(self.zeros(BLANK_TOKENS, config.text_dim) for _ in _texts(plan))
        picture = self.zeros(1, BLANK_TOKENS, config.image_dim) if self.spec.uses_clip else None
        if self.spec.is_vace:
            control = torch.zeros(1, config.vace_in_channels, frames, *size)
            return Conditioning(prompts, picture), control
        if self.spec.pins_picture:
            known = torch.zeros(1, config.out_channels, 1, *size)
        else:
            known = torch.zeros(1, config.in_channels - config.out_channels, frames, *size)
        return Conditioning(prompts, picture), known if plan.positions else None

    def _size(self, plan: Plan) -> tuple[int, int, int]:
        """The latents' frames, height and width."""
        pixels = self.spec.grid.pixels // self.experts[0].config.patch_size[-1]
        frames = (plan.num_frames - 1) // self.spec.frames_per_latent + 1 + _references(plan)
        return frames, plan.height // pixels, plan.width // pixels

    def _prompts(self, conditioning: Conditioning, scale: float) -> tuple[Tensor, Tensor | None]:
        prompts = conditioning.prompts[:1] if scale == 1 else conditioning.prompts
        # Wan was trained attending to the zeros after the prompt, so they cannot be left out.
        text = torch.stack([pad(p, (0, 0, 0, self.spec.text_tokens - len(p))) for p in prompts])
        picture, dtype = conditioning.picture, self.dtype
        return text.to(dtype), None if picture is None else picture.to(dtype)


class WanDecoder(Decoder):
    spec: WanSpec
    bytes_per_pixel = 12_500  # 9,100 measured at 832x480x81; encoding is not measured

    def __init__(self, spec: WanSpec, loader: Loader) -> None:
        super().__init__(spec, loader)
        self.vae = self.part(AutoencoderKLWan, "vae", WAN_VAE)
        vae.prepare(self.vae)
        self._fused = self.device.type == "cuda" and spec.speed.compile is not False
        statistics = [self.vae.config.latents_mean, self.vae.config.latents_std]
        self._mean, self._std = torch.tensor(statistics, device=self.device).view(2, -1, 1, 1, 1)

    def encode(self, plan: Plan, pictures: Sequence[Image]) -> Tensor:
        """TI2V's first latent frame; else a mask, and a grey clip with the pictures in place."""
        dtype = self.dtype
        if self.spec.pins_picture:
            return self._encode(self.pixels(pictures[0], dtype))
        frames = self.spec.picture_frames(plan)
        guides = {at: self.pixels(each, dtype) for at, each in zip(frames, pictures, strict=True)}
        if self.tiled:
            shape = 1, 3, plan.num_frames, plan.height, plan.width
            clip = torch.zeros(shape, dtype=dtype, device=self.device)
            for frame, pixels in guides.items():
                clip[:, :, frame, None] = pixels
            latents = self._encode(clip)
        else:
            stills = {frame: pixels[0, :, 0] for frame, pixels in guides.items()}
            latents = vae.encode_guides(self.vae, stills, plan.num_frames, self._fused)
            latents = (latents.float() - self._mean) / self._std

        # A channel for each frame that a latent frame stands for. The first stands for only one.
        group = self.spec.frames_per_latent
        mask = latents.new_zeros(1, group, *latents.shape[2:])
        for frame in frames:
            index, channel = divmod(frame + group - 1, group)
            mask[0, channel if frame else slice(None), index] = 1
        return torch.cat([mask, latents], dim=1)

    def encode_inputs(self, plan: Plan, inputs: Inputs) -> Tensor | Edit | None:
        guides = None
        if self.spec.is_vace:
            guides = self._control(plan, inputs)
        elif plan.positions:
            guides = self.encode(plan, inputs.keyframes())
        if not inputs.has("edit"):
            return guides
        clip = self._encode_clip(inputs.frames("edit")[None])
        if guides is not None and (count := _references(plan)):
            clip = torch.cat([guides[:, : clip.shape[1], :count], clip], dim=2)
        return Edit(clip, guides)

    def _control(self, plan: Plan, inputs: Inputs) -> Tensor:
        shape = plan.num_frames, plan.height, plan.width
        clip = inputs.frames("control") if inputs.has("control") else torch.zeros(3, *shape)
        anew = torch.ones(shape, dtype=torch.bool)
        if inputs.has("retake"):
            anew = inputs.mask().bool()
            clip = torch.where(anew, clip, inputs.frames("retake"))
        for at, picture in zip(self.spec.picture_frames(plan), inputs.keyframes(), strict=True):
            clip[:, at], anew[at] = self.pixels(picture, clip.dtype)[0, :, 0], False
        if inputs.has("extend"):
            count = (context := inputs.frames("extend")).shape[1]
            clip[:, :count], anew[:count] = context, False
        references = [
            self.pixels(vace.letterboxed(each, plan.width, plan.height), self.dtype)
            for each in inputs.pictures("reference")
        ]
        return vace.control_latents(self._encode_clip, clip[None], anew, references)

    def _encode_clip(self, clip: Tensor) -> Tensor:
        clip = clip.to(self.device, self.dtype)
        if self.tiled or self.vae.config.is_residual:
            return self._encode(clip)
        shown = clip[0].any(dim=(0, 2, 3)).tolist()
        stills = {at: clip[0, :, at] for at, is_shown in enumerate(shown) if is_shown or not at}
        latents = vae.encode_guides(self.vae, stills, len(shown), self._fused)
        return (latents.float() - self._mean) / self._std

    def decode(self, plan: Plan, latents: Tensor) -> Clip:
        latents = (latents * self._std + self._mean).to(self.dtype)
        decode = partial(vae.decode_runs, self.vae, fused=self._fused)
        if self.spec.parallel.vae > 1:
            return Clip(decode_tiles(self.vae, latents[0], decode, self.vae.config.patch_size or 1))
        if not self.tiled:
            self.techniques.add("vae_slicing")
            return Clip(decode(latents[0]))
        with self._stock_vae():
            return Clip([self.vae.decode(latents).sample[0]])

    def _encode(self, clip: Tensor) -> Tensor:
        with self._stock_vae():
            return (self.vae.encode(clip).latent_dist.mode().float() - self._mean) / self._std

    @contextmanager
    def _stock_vae(self) -> Iterator[None]:
        """diffusers keeps past frames on the VAE itself, and leaves them there after an error."""
        self.set_tiling(self.vae)
        try:
            yield
        finally:
            self.vae.clear_cache()


ENCODER, DENOISER, DECODER = WanEncoder, WanDenoiser, WanDecoder
