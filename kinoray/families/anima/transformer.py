"""diffusers' Cosmos transformer, with only the work on image tokens left inside a step.

A step is short, so small kernels and Python count. The text's keys and values, the rotary table and
the modulations of every block at every timestep are made once for a request.
"""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_cosmos import CosmosTransformerBlock
from torch import Tensor
from torch.nn import functional

from kinoray.accel.attention.dense import attend
from kinoray.accel.compile import varying
from kinoray.accel.layout import Layout
from kinoray.accel.norms import Branch, Normed, add, add_and_norm, projections, widening
from kinoray.accel.parallel import marks
from kinoray.engine.sampling import Sampler
from kinoray.families.anima.weights import CONDITIONER, ORIGINAL
from kinoray.loading.names import Renaming

LAYOUT = Layout(
    blocks=("transformer_blocks",),
    outside_forward=(
        "attn2.to_k",
        "attn2.to_v",
        *(f"norm{branch}.linear_{layer}" for branch in (1, 2, 3) for layer in (1, 2)),
    ),
    original_names=(ORIGINAL,),
    full_precision=("norm1", "norm2", "norm3"),
)
CONDITIONER_LAYOUT = Layout(original_names=(Renaming({"^text_conditioner": CONDITIONER}),))

Pair = tuple[Tensor, Tensor]


class Block(CosmosTransformerBlock):
    """The stock block's layers, given what does not depend on the image."""

    def modulations(self, time: Tensor, shared: Tensor) -> Tensor:
        """[steps, 3, 3, width]: a shift, a scale and a gate for each of the three branches."""
        norms = self.norm1, self.norm2, self.norm3
        rows = torch.stack([norm.linear_2(norm.linear_1(time)) for norm in norms], dim=1)
        return (rows + shared[:, None]).unflatten(2, (3, -1))

    def remember(self, context: Tensor) -> Pair:
        """The keys and values of the text."""
        key, value = _keys_and_values(self.attn2, context)
        return varying(key, 1), varying(value, 1)

    def forward(self, x: Tensor, modulation: Tensor, text: Pair, rotary: Pair) -> Tensor:
        def turn(tokens: Tensor) -> Tensor:
            return apply_rotary_emb(tokens, rotary, use_real_unbind_dim=-2, sequence_dim=1)

        own, other = self.attn1, self.attn2
        shift, scale, gate = modulation[0]
        x, normed = add_and_norm(x, None, self.norm1.norm, projections(own), (shift, scale))
        key, value = _keys_and_values(own, normed)
        mixed = marks.attend_all(turn(_queries(own, normed)), turn(key), value)
        branch = Branch(own.to_out[0](mixed.flatten(2)), gate)

        shift, scale, gate = modulation[1]
        x, normed = add_and_norm(x, branch, self.norm2.norm, [other.to_q], (shift, scale))
        branch = Branch(other.to_out[0](attend(_queries(other, normed), *text).flatten(2)), gate)

        shift, scale, gate = modulation[2]
        x, normed = add_and_norm(x, branch, self.norm3.norm, widening(self.ff), (shift, scale))
        return add(x, Branch(self.ff(normed), gate))


def _queries(attn: Any, tokens: Normed) -> Tensor:
    return attn.norm_q(attn.to_q(tokens).unflatten(2, (attn.heads, -1)))


def _keys_and_values(attn: Any, tokens: Normed) -> Pair:
    key, value = (to(tokens).unflatten(2, (attn.heads, -1)) for to in (attn.to_k, attn.to_v))
    return attn.norm_k(key), value


class Velocity:
    """The network bound to some stills: latents and a step's index in, velocities out."""

    def __init__(
        self,
        network: Any,
        passes: Sequence[Tensor],
        times: Tensor,
        latents: Tensor,
        sampler: Sampler,
    ) -> None:
        """Each of `passes` is [branches x stills, tokens, width]: contexts that run as a batch."""
        self._network, self._cache, self._graphs = network, sampler.cache, sampler.graphs
        self._blocks = list(network.transformer_blocks)
        self._rotary = marks.split_tokens(network.rope(latents), 0)
        self._padding_mask = times.new_zeros(len(latents), 1, *latents.shape[2:])
        self._passes = [[block.remember(batch) for block in self._blocks] for batch in passes]
        self._shared, self._time = network.time_embed(times, times)
        time = functional.silu(self._time)
        modulations = [block.modulations(time, self._shared) for block in self._blocks]
        self._modulations = torch.stack(modulations, dim=1)

    def __call__(self, latents: Tensor, index: int) -> Tensor:
        """[branches, stills, channels, 1, height, width]."""
        now = self._modulations[index], self._time[index, None], self._shared[index, None]
        return self._graphs.run(self._forward, latents.to(self._padding_mask.dtype), *now)

    def _forward(self, latents: Tensor, table: Tensor, time: Tensor, shared: Tensor) -> Tensor:
        network, modulations = self._network, table.unbind()
        image = network.patch_embed(torch.cat([latents, self._padding_mask], dim=1))
        own = marks.split_tokens(image.flatten(1, 3), 1)
        tokens = torch.cat([self._run(own, modulations, texts) for texts in self._passes])
        tokens = network.norm_out(tokens, time, shared)
        tokens = marks.join_branches(marks.join_tokens(network.proj_out(tokens)))
        # [prompts, rows, columns, 2, 2, channels] to [prompts, channels, 1, height, width]
        patches = tokens.view(len(tokens), *image.shape[2:4], 2, 2, -1)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, *latents.shape)

    def _run(self, image: Tensor, modulations: Sequence[Tensor], texts: list[Pair]) -> Tensor:
        def call(index: int, x: Tensor) -> Tensor:
            return self._blocks[index](x, modulations[index], texts[index], self._rotary)

        x = image.repeat(len(texts[0][0]) // len(image), 1, 1)
        return self._cache.run(len(texts), x, call, modulations[0][None])
