"""One block of the two-stream transformer.

From LTX-2.3 on, each attention head has a gate, and the step's time also modulates the text and the
attention to it. The text's keys and values then change with every step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers.models.transformers.transformer_ltx2 import LTX2VideoTransformerBlock
from torch import Tensor, nn

from kinoray.accel.attention.dense import attend
from kinoray.accel.norms import Branch, Normed, add, add_and_norm, widening
from kinoray.accel.parallel import marks
from kinoray.accel.rotary import norm_and_turn_halves

EXCHANGE_ROWS = 5

Pair = tuple[Tensor, Tensor]
Text = tuple[Tensor, ...]
"""Its keys and values for one block or, where the block modulates the text, the text alone."""


class Stream(NamedTuple):
    """What every block is told about the video tokens, or about the audio tokens."""

    rotary: Pair
    clock: Pair
    """Rotary tables of time alone, which picture and sound have in common."""
    time: Tensor
    """[times, rows, width]: the last five rows modulate the exchange, and the others the rest."""
    pinned: Tensor | None
    """[tokens, 1]: which of the times each token takes. Where it is true, that is the second."""
    text_time: Tensor | None = None
    """[2, width]: the text's shift and scale."""

    def modulation(self, *tables: Tensor) -> list[Tensor]:
        return per_token(self.time + torch.cat(tables), self.pinned)


class Omit(NamedTuple):
    """What a block leaves out, so that guidance has a worse prediction to move away from."""

    video_attention: bool = False
    audio_attention: bool = False
    exchange: bool = False
    video: bool = False
    """All work on the video, where nothing is exchanged and only the sound is wanted."""


NOTHING = Omit()


class Block(LTX2VideoTransformerBlock):
    """Each stream attends to itself, to the text and to the other stream, then feeds forward."""

    def forward(
        self,
        video: Tensor,
        audio: Tensor,
        v: Stream,
        a: Stream,
        v_text: Text,
        a_text: Text,
        omit: Omit = NOTHING,
    ) -> Pair:
        vm = v.modulation(self.scale_shift_table, self.video_a2v_cross_attn_scale_shift_table)
        am = a.modulation(self.audio_scale_shift_table, self.audio_a2v_cross_attn_scale_shift_table)
        v_table = a_table = None
        if self.cross_attn_adaln:
            v_table = self.prompt_scale_shift_table + v.text_time
            a_table = self.audio_prompt_scale_shift_table + a.text_time

        x: Normed
        branch = None  # The video's last, which is added where the next norm is taken.
        if not omit.video:
            own = self.attn1
            _, x = add_and_norm(video, None, self.norm1, _readers(own, "qkv"), (vm[0], vm[1]))
            mixed = _attend_own(own, x, v.rotary, omit.video_attention, marks.attend_all)
            video, branch = _attend_text(
                self.attn2, self.norm2, video, Branch(mixed, vm[2]), v_text, vm, v_table
            )

        x = modulate(self.audio_norm1(audio), shift=am[0], scale=am[1])
        mixed = _attend_own(self.audio_attn1, x, a.rotary, omit.audio_attention)
        audio = add(
            *_attend_text(
                self.audio_attn2, self.audio_norm2, audio, Branch(mixed, am[2]), a_text, am, a_table
            )
        )

        if not omit.exchange:
            vx, ax = vm[-EXCHANGE_ROWS:], am[-EXCHANGE_ROWS:]
            norm, heard = self.audio_to_video_norm, self.video_to_audio_norm(audio)
            to_video, to_audio = self.audio_to_video_attn, self.video_to_audio_attn
            sound = memory(to_video, modulate(heard, scale=ax[0], shift=ax[1]), a.clock)
            video, x = add_and_norm(video, branch, norm, _readers(to_video, "q"), (vx[1], vx[0]))
            branch = Branch(_attend(to_video, x, sound, v.clock), vx[4])
            _, x = add_and_norm(video, None, norm, _readers(to_audio, "kv"), (vx[3], vx[2]))
            picture = memory(to_audio, x, v.clock)
            x = modulate(heard, scale=ax[2], shift=ax[3])
            look = partial(marks.attend_all, whole_query=True)
            audio = audio + ax[4] * _attend(to_audio, x, picture, a.clock, look)

        if not omit.video:
            video, x = add_and_norm(video, branch, self.norm3, widening(self.ff), (vm[3], vm[4]))
            video = add(video, Branch(self.ff(x), vm[5]))
        x = modulate(self.audio_norm3(audio), shift=am[3], scale=am[4])
        return video, audio + am[5] * self.audio_ff(x)


def per_token(rows: Tensor, pinned: Tensor | None) -> list[Tensor]:
    if pinned is None:
        return list(rows[0].unbind())
    if pinned.dtype != torch.bool:
        return [row[pinned[:, 0]] for row in rows.unbind(1)]
    return [torch.where(pinned, row[1], row[0]) for row in rows.unbind(1)]


def modulate(x: Tensor, *, scale: Tensor, shift: Tensor) -> Tensor:
    return x * (1 + scale) + shift


def memory(attention: Any, x: Normed, rotary: Pair | None = None) -> Pair:
    keys = _normed_heads(attention, attention.norm_k, attention.to_k(x), rotary)
    return keys, _heads(attention, attention.to_v(x))


def _readers(attention: Any, letters: str) -> list[nn.Module]:
    """Those projections, and the heads' gate, which reads what the queries are made from."""
    gate = attention.to_gate_logits if "q" in letters else None
    layers = [getattr(attention, f"to_{letter}") for letter in letters]
    return layers if gate is None else [*layers, gate]


def _heads(attention: Any, x: Tensor) -> Tensor:
    """[batch, tokens, heads, head size]"""
    return x.unflatten(2, (attention.heads, -1))


def _normed_heads(attention: Any, norm: nn.Module, x: Tensor, rotary: Pair | None) -> Tensor:
    if rotary is None:
        return _heads(attention, norm(x))
    return norm_and_turn_halves(norm, _heads(attention, x), rotary)


def _attend(
    attention: Any,
    x: Normed,
    remembered: Text,
    rotary: Pair | None = None,
    how: Callable[..., Tensor] | None = None,
) -> Tensor:
    queries = _normed_heads(attention, attention.norm_q, attention.to_q(x), rotary)
    return _out(attention, x, (how or attend)(queries, *remembered))


def _out(attention: Any, x: Normed, heads: Tensor) -> Tensor:
    if attention.to_gate_logits is not None:
        heads = heads * (2 * attention.to_gate_logits(x).sigmoid())[..., None]
    return attention.to_out[0](heads.flatten(2))


def _attend_own(
    attention: Any, x: Normed, rotary: Pair, omitted: bool, how: Callable[..., Tensor] | None = None
) -> Tensor:
    """Where attention is omitted, each token gets its own value and no other's."""
    if omitted:
        return _out(attention, x, _heads(attention, attention.to_v(x)))
    return _attend(attention, x, memory(attention, x, rotary), rotary, how)


def _attend_text(
    attention: Any,
    norm: nn.Module,
    tokens: Tensor,
    last: Branch,
    text: Text,
    rows: list[Tensor],
    table: Tensor | None,
) -> tuple[Tensor, Branch]:
    """The tokens with their `last` branch added, and the text's branch."""
    modulation = gate = None
    if table is not None:
        text = memory(attention, modulate(text[0], shift=table[0], scale=table[1]))
        modulation, gate = (rows[6], rows[7]), rows[8]
    tokens, x = add_and_norm(tokens, last, norm, _readers(attention, "q"), modulation)
    return tokens, Branch(_attend(attention, x, text), gate)
