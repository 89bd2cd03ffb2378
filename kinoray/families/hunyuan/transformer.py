"""diffusers' transformer, run on the valid tokens alone.

The stock forward pass carries about 2,000 context tokens, nearly all padding, and builds a dense
mask in every block to hide them. Without the padding no mask is needed and the result is the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kinoray.accel.cache import Cache
from kinoray.accel.compile import varying
from kinoray.accel.layout import PREFIXES, Layout
from kinoray.accel.parallel import marks
from kinoray.accel.rotary import norm_and_turn
from kinoray.families.hunyuan import names

LAYOUT = Layout(
    blocks=("transformer_blocks",),
    original_names=(names.TENCENT, names.COMFY_ORG, names.older_comfyui, names.comfyui),
    # diffusers registers the text's projections as k, v, q. Every fused file has q, k, v.
    fused=(("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj")),
    prefixes=(*PREFIXES, f"{names.SAVED}."),
    swapped_halves=("norm_out.linear",),
    full_precision=("norm1.linear", "norm1_context.linear"),
    few_tokens=(*(f"attn.add_{part}_proj" for part in "qkv"), "attn.to_add_out", "ff_context"),
)


@dataclass(frozen=True)
class Prompt:
    text: Tensor
    """[tokens, width] from Qwen2.5-VL."""
    glyphs: Tensor | None
    """[tokens, width] from ByT5, when the prompt quotes something."""


class JointAttention:
    """Video and context attend to each other. The block's mask argument carries key counts."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, Tensor]:
        def heads(projection: Any, tokens: Tensor) -> Tensor:
            return projection(tokens).unflatten(2, (attn.heads, -1))

        video, context, rotary = hidden_states, encoder_hidden_states, image_rotary_emb
        asking = attn.norm_added_q(heads(attn.add_q_proj, context))
        query = norm_and_turn(attn.norm_q, heads(attn.to_q, video), rotary, asking)
        asked = attn.norm_added_k(heads(attn.add_k_proj, context))
        key = norm_and_turn(attn.norm_k, heads(attn.to_k, video), rotary, asked)
        value = torch.cat([heads(attn.to_v, video), heads(attn.add_v_proj, context)], dim=1)
        mixed = marks.attend_all(query, key, value, attention_mask).flatten(2)
        count = video.shape[1]
        return attn.to_out[0](mixed[:, :count]), attn.to_add_out(mixed[:, count:])


class _Context:
    """One guidance branch's context, with all that does not depend on the timestep done once."""

    def __init__(self, network: Any, prompt: Prompt, picture: Tensor | None) -> None:
        self._refiner = network.context_embedder
        self._text_kind, glyph_kind, picture_kind = network.cond_type_embed.weight
        self._pooled = prompt.text.float().mean(dim=0, keepdim=True).to(prompt.text.dtype)
        self._text = self._refiner.proj_in(prompt.text)[None]
        self._fixed = []
        if picture is not None:
            self._fixed.append(network.image_embedder(picture) + picture_kind)
        if prompt.glyphs is not None:
            self._fixed.append(network.context_embedder_2(prompt.glyphs) + glyph_kind)

    def at(self, timestep: Tensor) -> Tensor:
        time = self._refiner.time_text_embed(timestep, self._pooled)
        text = self._refiner.token_refiner(self._text, time)[0] + self._text_kind
        return torch.cat([*self._fixed, text])


class Velocity:
    """The network bound to one request: inputs and a time in, one velocity per prompt out."""

    def __init__(
        self,
        network: Any,
        prompts: Sequence[Prompt],
        picture: Tensor | None,
        latents: Tensor,
        batched: bool,
        cache: Cache,
    ) -> None:
        self._cache = cache
        self._network = network
        self._rotary = marks.split_tokens(network.rope(latents), 0)
        contexts = [_Context(network, prompt, picture) for prompt in marks.own_branch(prompts)]
        self._passes = [contexts] if batched else [[context] for context in contexts]

    def __call__(self, inputs: Tensor, timestep: Tensor, target: Tensor | None) -> Tensor:
        """`target` is where the step ends, which only the meanflow checkpoint is told."""
        time = self._network.time_embed(timestep, timestep_r=target)
        video = marks.split_tokens(self._network.x_embedder(inputs), 1)
        passes = ([context.at(timestep) for context in batch] for batch in self._passes)
        tokens = torch.cat([self._blocks(video, contexts, time) for contexts in passes])
        tokens = marks.join_branches(marks.join_tokens(tokens))
        # Patches are single latents, so the tokens only need their grid back.
        return tokens.transpose(1, 2).unflatten(2, inputs.shape[2:])

    def _blocks(self, video: Tensor, contexts: list[Tensor], time: Tensor) -> Tensor:
        batch = len(contexts)
        lengths = torch.tensor([video.shape[1] + len(c) for c in contexts]) if batch > 1 else None
        video, time = video.expand(batch, -1, -1).contiguous(), time.repeat(batch, 1)
        context = varying(pad_sequence(contexts, batch_first=True), 1)
        blocks = self._network.transformer_blocks

        def call(index: int, tokens: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            return blocks[index](*tokens, time, lengths, self._rotary)

        video, _ = self._cache.run(len(blocks), (video, context), call, time)
        return self._network.proj_out(self._network.norm_out(video, time))
