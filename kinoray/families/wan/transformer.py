"""diffusers' transformer, with all that does not depend on the step done once per request.

The stock forward pass rebuilds the rotary tables, and projects the prompt to keys and values in
every block, at every step. For TI2V it also embeds the timestep once per token.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn

from kinoray.accel.attention.dense import attend
from kinoray.accel.attention.padded import attend_padded
from kinoray.accel.cache import Cache
from kinoray.accel.compile import varying
from kinoray.accel.layout import Layout
from kinoray.accel.norms import Branch, add, add_and_norm, projections, widening
from kinoray.accel.parallel import marks
from kinoray.accel.rotary import norm_and_turn
from kinoray.accel.torch_private import recast
from kinoray.families.wan.weights import ORIGINAL


class WanLayout(Layout):
    def each_block(self, network: nn.Module) -> Iterator[nn.Module]:
        """In the order in which they run, by which offload and sharding fetch ahead."""
        controls = _controls(network)
        for index, block in enumerate(super().each_block(network)):
            if index in controls:
                yield controls[index]
            yield block


def _controls(network: Any) -> dict[int, Any]:
    """VACE's blocks, each by the layer that it steers."""
    layers = sorted(network.config.get("vace_layers", ()))
    return dict(zip(layers, getattr(network, "vace_blocks", ()), strict=True))


LAYOUT = WanLayout(
    blocks=("blocks",),
    outside_forward=("attn2.to_k", "attn2.to_v", "attn2.add_k_proj", "attn2.add_v_proj"),
    original_names=(ORIGINAL,),
    # Wan2.1's CLIP branch, which adapters made for it carry, and Wan2.2 lacks.
    optional=(
        *("cross_attn.k_img", "cross_attn.v_img", "cross_attn.norm_k_img", "img_emb"),
        *("attn2.add_k_proj", "attn2.add_v_proj", "attn2.norm_added_k", "image_embedder"),
    ),
)

Context = tuple[tuple[Tensor, ...], ...]
"""One block's keys and values: of the prompt and, for Wan2.1, of the picture.

The prompt's may be followed by its lengths without the padding.
"""


def prepare(network: Any) -> None:
    block: Any
    for block in LAYOUT.each_block(network):
        block.attn1.set_processor(SelfAttention())
        block.attn2.set_processor(CrossAttention())
    recast(Block, *network.blocks)


class Block(WanTransformerBlock):
    """The stock block's arithmetic, in which modulation and gates have 32 bits."""

    def forward(
        self, x: Tensor, context: Context, time: Tensor, rotary: tuple[Tensor, Tensor]
    ) -> Tensor:
        """`time` is [1, 6, width], or [1, tokens, 6, width]."""
        rows = (self.scale_shift_table + time.float()).unbind(-2)
        x, normed = add_and_norm(x, None, self.norm1, projections(self.attn1), (rows[0], rows[1]))
        branch = Branch(self.attn1(normed, None, None, rotary), rows[2])
        x, normed = add_and_norm(x, branch, self.norm2, [self.attn2.to_q])
        branch = Branch(self.attn2(normed, context, None, None))
        x, normed = add_and_norm(x, branch, self.norm3, widening(self.ffn), (rows[3], rows[4]))
        return add(x, Branch(self.ffn(normed), rows[5]))


def _heads(attn: Any, tokens: Tensor) -> Tensor:
    return tokens.unflatten(2, (attn.heads, -1))


class SelfAttention:
    def __call__(
        self, attn: Any, video: Tensor, context: None, mask: None, rotary: tuple[Tensor, Tensor]
    ) -> Tensor:
        query = norm_and_turn(attn.norm_q, _heads(attn, attn.to_q(video)), rotary)
        key = norm_and_turn(attn.norm_k, _heads(attn, attn.to_k(video)), rotary)
        mixed = marks.attend_all(query, key, _heads(attn, attn.to_v(video)))
        return attn.to_out[0](mixed.flatten(2))


class CrossAttention:
    def __call__(
        self, attn: Any, video: Tensor, context: Context, mask: None, rotary: None
    ) -> Tensor:
        query = _heads(attn, attn.norm_q(attn.to_q(video)))
        mixed = (attend_padded if len(context[0]) == 3 else attend)(query, *context[0])
        for key, value in context[1:]:
            mixed = mixed + attend(query, key, value)
        return attn.to_out[0](mixed.flatten(2))


def _context(attn: Any, text: Tensor, picture: Tensor | None, lengths: Tensor) -> Context:
    pairs = [(attn.norm_k(attn.to_k(text)), attn.to_v(text))]
    if picture is not None:
        picture = picture.expand(len(text), -1, -1)
        pairs.append((attn.norm_added_k(attn.add_k_proj(picture)), attn.add_v_proj(picture)))
    prompt, *others = ((_heads(attn, key), _heads(attn, value)) for key, value in pairs)
    for key, value in others:  # A warm-up does not know how many tokens CLIP makes.
        varying(key, 1)
        varying(value, 1)
    return (*prompt, lengths), *others


def _own_tokens(patches: Tensor) -> Tensor:
    return marks.split_tokens(patches.flatten(2).transpose(1, 2), 1).contiguous()


class Velocity:
    """The network bound to one request: inputs and a time in, one velocity per prompt out."""

    def __init__(
        self,
        network: Any,
        prompts: Tensor,
        picture: Tensor | None,
        latents: Tensor,
        batched: bool,
        cache: Cache,
        expert: int,
        control: Tensor | None = None,
        control_scale: float = 1,
        lengths: Sequence[int] = (),
    ) -> None:
        """`prompts` is [branches, tokens, width] and `picture` [1, tokens, width].

        `control` is for VACE, and has the latents' frames, height and width. `lengths` says of each
        prompt how many tokens come before its zeros.
        """
        self._control, self._control_scale = control, control_scale
        self._controls = _controls(network)
        self._network, self._cache, self._expert = network, cache, expert
        self._rotary = marks.split_tokens(tuple(t[0, :, 0] for t in network.rope(latents)), 0)
        embed = network.condition_embedder
        text = embed.text_embedder(marks.own_branch(prompts))
        picture = None if picture is None else embed.image_embedder(picture)
        ends = torch.tensor(marks.own_branch(lengths or [prompts.shape[1]] * len(prompts)))
        size, blocks = len(text) if batched else 1, list(LAYOUT.each_block(network))
        self._passes = [
            {block: _context(block.attn2, batch, picture, own) for block in blocks}
            for batch, own in zip(text.split(size), ends.split(size), strict=True)
        ]

    def __call__(self, inputs: Tensor, times: Tensor) -> Tensor:
        """`times` holds one timestep for the clip, or one for each latent frame."""
        network, embed = self._network, self._network.condition_embedder
        video = network.patch_embedding(inputs)
        grid = video.shape[2:]
        video = _own_tokens(video)

        time = embed.time_embedder(embed.timesteps_proj(times)).to(video.dtype)
        modulation = embed.time_proj(embed.act_fn(time)).unflatten(1, (6, -1))
        moment = modulation[-1:]
        if len(times) > 1:
            frames = torch.arange(grid.numel(), device=video.device) // (grid[1] * grid[2])
            frames = marks.split_tokens(frames, 0)
            time, modulation = time[frames], modulation[frames][None]

        passes = (self._blocks(video, each, modulation, moment) for each in self._passes)
        tokens = torch.cat([self._head(each, time) for each in passes])
        tokens = marks.join_branches(marks.join_tokens(tokens))
        patches = tokens.view(len(tokens), *grid, *network.config.patch_size, -1)
        return patches.permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(len(tokens), -1, *inputs.shape[2:])

    def _blocks(
        self, video: Tensor, contexts: Mapping[Any, Context], modulation: Tensor, moment: Tensor
    ) -> Tensor:
        """Each VACE block runs beside its layer. Run first, they would leave a copy of the tokens
        apiece, and a cache could not skip them."""
        network, control = self._network, None
        video = video.expand(len(contexts[network.blocks[0]][0][0]), -1, -1).contiguous()

        def call(index: int, video: Tensor) -> Tensor:
            nonlocal control
            block = network.blocks[index]
            if (steer := self._controls.get(index)) is None:
                return block(video, contexts[block], modulation, self._rotary)
            if index == 0:
                control = _own_tokens(network.vace_patch_embedding(self._control))
            hint, control = steer(video, contexts[steer], control, modulation, self._rotary)
            video = block(video, contexts[block], modulation, self._rotary)
            return video.add_(hint, alpha=self._control_scale)

        return self._cache.run(len(network.blocks), video, call, moment, self._expert)

    def _head(self, video: Tensor, time: Tensor) -> Tensor:
        network = self._network
        shift, scale = network.scale_shift_table[0, :, None] + time
        normal = network.norm_out(video.float()).mul_(1 + scale).add_(shift)
        return network.proj_out(normal.to(video.dtype))
