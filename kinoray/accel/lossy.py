"""Which steps and layers of a request approximate, and the attention that follows from that."""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from torch import Tensor

from kinoray.accel.attention import fp8_mixing, int8, kernels, sparse
from kinoray.accel.attention.dense import attend
from kinoray.accel.attention.tiling import Video
from kinoray.accel.operators import opaque
from kinoray.accel.quant.late_fp8 import Switch
from kinoray.models.speed import SparseAttention, Speed, exact_steps


@dataclass(frozen=True)
class Manner:
    """How a step computes. Steps of one manner launch the same kernels."""

    fp8: bool = False
    int8_attention: bool = False
    sparsity: SparseAttention | None = None
    video: Video | None = None
    fp8_attention: bool = False


_now: ContextVar[tuple[Manner, set[str]]] = ContextVar("manner", default=(Manner(), set()))


class Approximations:
    """Of one request."""

    def __init__(
        self, speed: Speed | None = None, fp8_switch: Switch | None = None, at_once: bool = False
    ) -> None:
        """With `at_once`, the 8-bit techniques wait for no step."""
        self._speed, self._switch = speed or Speed(), fp8_switch or Switch()
        self._at_once = at_once
        self.techniques: set[str] = set()
        """Those that have acted."""

    @contextmanager
    def step(self, index: int, count: int, video: Video | None) -> Iterator[None]:
        def is_past(share: float | None) -> bool:
            return share is not None and index >= exact_steps(share, count)

        def is_8_bit(share: float | None) -> bool:
            return share is not None if self._at_once else is_past(share)

        speed, sparsity = self._speed, self._speed.sparse_attention
        is_long = video and sparse.is_long(math.prod(video.grid))
        if not (sparsity and is_long and is_past(sparsity.dense_steps)):
            sparsity = None
        fp8 = is_8_bit(speed.fp8_after) and self._switch.is_usable
        if fp8:
            self.techniques.add("fp8_after")
        scores, mixing = map(is_8_bit, (speed.int8_attention_after, speed.fp8_attention_after))
        chosen = Manner(fp8, scores, sparsity, video, scores and mixing)
        self._switch.is_on = fp8
        try:
            with _holding((chosen, self.techniques)):
                yield
        finally:
            self._switch.is_on = False


def manner() -> Manner:
    """Of the step that is running."""
    return _now.get()[0]


def layer(index: int) -> AbstractContextManager[None]:
    """Around the call of one of the transformer's layers, outside its compiled graph."""
    chosen, techniques = _now.get()
    if chosen.sparsity and index < chosen.sparsity.dense_layers:
        chosen = replace(chosen, sparsity=None)
    return _holding((chosen, techniques))


@contextmanager
def _holding(value: Any) -> Iterator[None]:
    token = _now.set(value)
    try:
        yield
    finally:
        _now.reset(token)


# Opaque to the compiler, so that every kind of attention shares one graph.
@opaque("attend_video", lambda query, *_: query.new_empty(query.shape))
def attend_video(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None) -> Tensor:
    """`attend` among all of a video's tokens and its text, in this layer's manner."""
    chosen, techniques = _now.get()
    eight_bit = chosen.int8_attention and sparse.is_long(key.shape[1]) and _has_8_bits(query)
    if not (eight_bit or chosen.sparsity):
        return attend(query, key, value, lengths)
    if eight_bit:
        techniques.add("int8_attention")
    if fp8 := eight_bit and chosen.fp8_attention and _has_fp8(query, chosen):
        techniques.add("fp8_attention")
    if lengths is None and not chosen.sparsity:
        return _in_8_bits(query, key, value, fp8)
    parts = [(slice(None), key.shape[1])]
    if lengths is not None:
        parts = [(slice(item, item + 1), end) for item, end in enumerate(lengths.tolist())]
    mixed = query.new_empty(query.shape)
    for items, end in parts:
        given = query[items], key[items, :end], value[items, :end]
        if chosen.sparsity and (video := chosen.video):
            techniques.add("sparse_attention")
            density = chosen.sparsity.density
            sparse.attend_sparsely(*given, video, density, mixed[items], eight_bit, fp8)
        else:
            mixed[items] = _in_8_bits(*given, fp8)
    return mixed


def _in_8_bits(query: Tensor, key: Tensor, value: Tensor, fp8: bool) -> Tensor:
    if name := kernels.name_for("eight_bit", query):
        return kernels.attend(name, query, key, value, eight_bit=True, fp8=fp8)
    return (fp8_mixing.attend if fp8 else attend)(*int8.rounded(query, key, sparse.BLOCK), value)


def _has_8_bits(query: Tensor) -> bool:
    if query.is_cuda and not kernels.name_for("eight_bit", query):
        _say_once("`speed.int8_attention_after` is left out: no kernel in use has 8 bits")
        return False
    return True


def _has_fp8(query: Tensor, chosen: Manner) -> bool:
    name = kernels.name_for("sparse" if chosen.sparsity else "eight_bit", query)
    if name != "hopper" and (name or query.is_cuda):
        _say_once("`speed.fp8_attention_after` is left out: only the Hopper kernel has it")
        return False
    return True


_say_once = cache(logging.getLogger(__name__).warning)
