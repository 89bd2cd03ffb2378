"""diffusers' transformer, with text and video kept as one sequence.

The stock block joins and splits the two twice, turns a slice of its queries and keys in place, and
calls PyTorch's attention directly. Here a flag per token picks the modulation, and the text's rows
of the rotary table turn by nothing, so every operation runs over all tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.embeddings import (
    apply_rotary_emb,
    get_3d_rotary_pos_embed,
    get_3d_sincos_pos_embed,
)
from diffusers.models.transformers.cogvideox_transformer_3d import CogVideoXBlock
from torch import Tensor
from torch.nn import functional

from kinoray.accel.cache import Cache
from kinoray.accel.layout import Layout
from kinoray.accel.norms import Branch, add, add_and_norm, projections, widening
from kinoray.accel.parallel import marks

LAYOUT = Layout(blocks=("transformer_blocks",), full_precision=("norm1.linear", "norm2.linear"))


class Block(CogVideoXBlock):
    """The stock block's layers, on [batch, text and video tokens, width]."""

    def forward(
        self, x: Tensor, time: Tensor, is_text: Tensor, rotary: tuple[Tensor, Tensor]
    ) -> Tensor:
        attn: Any = self.attn1
        modulation, gate = _modulation(self.norm1, time)
        x, normed = add_and_norm(x, None, self.norm1.norm, projections(attn), modulation, is_text)
        query, key, value = (to(normed).unflatten(2, (attn.heads, -1)) for to in projections(attn))
        query = apply_rotary_emb(attn.norm_q(query), rotary, sequence_dim=1)
        key = apply_rotary_emb(attn.norm_k(key), rotary, sequence_dim=1)
        branch = Branch(attn.to_out[0](marks.attend_all(query, key, value).flatten(2)), gate)
        modulation, gate = _modulation(self.norm2, time)
        x, normed = add_and_norm(x, branch, self.norm2.norm, widening(self.ff), modulation, is_text)
        return add(x, Branch(self.ff(normed), gate), is_text)


def _modulation(norm: Any, time: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Each has a row for the video, and one for the text."""
    shift, scale, gate = norm.linear(norm.silu(time)).view(2, 3, -1).unbind(1)
    return (shift, scale), gate


class Prediction:
    """The network bound to one request: inputs and a step's index in, one output per prompt out."""

    def __init__(
        self,
        network: Any,
        passes: Sequence[Tensor],
        timesteps: Tensor,
        latents: Tensor,
        cache: Cache,
    ) -> None:
        """Each of `passes` is [prompts, tokens, width]: the texts that run as one batch."""
        self._network, self._cache = network, cache
        self._texts = [network.patch_embed.text_proj(batch) for batch in passes]
        self._times = network.time_embedding(network.time_proj(timesteps).to(latents.dtype))
        self._positions = _positions(network.patch_embed, latents)
        count = passes[0].shape[1]
        cos, sin = _rotary(network.config, latents)
        rotary = (
            functional.pad(cos, (0, 0, count, 0), value=1),
            functional.pad(sin, (0, 0, count, 0), value=0),
        )
        is_text = torch.arange(count + len(cos), device=cos.device)[:, None] < count
        self._rotary, self._is_text = marks.split_tokens((rotary, is_text), 0)

    def __call__(self, inputs: Tensor, index: int) -> Tensor:
        """[1, frames, channels, height, width] in, and the same out with one item per prompt."""
        patches = self._network.patch_embed.proj(inputs[0]).permute(0, 2, 3, 1)
        video, time = patches.flatten(0, 2), self._times[index, None]
        tokens = marks.join_branches(torch.cat([self._run(t, video, time) for t in self._texts]))
        side = self._network.config.patch_size
        tokens = tokens.view(len(tokens), *patches.shape[:3], -1, side, side)
        return tokens.permute(0, 1, 4, 2, 5, 3, 6).flatten(5, 6).flatten(3, 4)

    def _run(self, text: Tensor, video: Tensor, time: Tensor) -> Tensor:
        network = self._network
        x = torch.cat([text, video.expand(len(text), -1, -1)], dim=1)
        if self._positions is not None:
            x += self._positions

        def call(index: int, x: Tensor) -> Tensor:
            return network.transformer_blocks[index](x, time, self._is_text, self._rotary)

        x = self._cache.run(len(network.transformer_blocks), marks.split_tokens(x, 1), call, time)
        x = network.norm_final(marks.join_tokens(x)[:, text.shape[1] :])
        return network.proj_out(network.norm_out(x, temb=time))


def _positions(embed: Any, latents: Tensor) -> Tensor | None:
    """A learned table fits one size and length.

    At another length diffusers puts sines in its place. At another size there is none, as in the
    network of AniSora's makers.
    """
    _, frames, _, height, width = latents.shape
    fits = (height, width) == (embed.sample_height, embed.sample_width)
    if not (embed.use_learned_positional_embeddings and fits):
        return None
    length = (frames - 1) * embed.temporal_compression_ratio + 1
    if length == embed.sample_frames:
        return embed.pos_embedding
    grid = width // embed.patch_size, height // embed.patch_size
    scales = embed.spatial_interpolation_scale, embed.temporal_interpolation_scale
    sines = get_3d_sincos_pos_embed(embed.embed_dim, grid, frames, *scales, latents.device, "pt")
    sines = functional.pad(sines.flatten(0, 1), (0, 0, embed.max_text_seq_length, 0))
    return sines[None].to(latents.dtype)


def _rotary(config: Any, latents: Tensor) -> tuple[Tensor, Tensor]:
    """Rows and columns count in whole numbers at any size, as in the makers' code."""
    side = config.patch_size
    grid = latents.shape[3] // side, latents.shape[4] // side
    cos, sin = get_3d_rotary_pos_embed(
        config.attention_head_dim, ((0, 0), grid), grid, latents.shape[1], device=latents.device
    )
    return cos, sin
