"""Frames brought to an exact size, rate and count, with only a few of them in memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import chain, groupby, islice, repeat
from typing import Literal

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from kinoray.errors import KinorayError
from kinoray.media.delivery import Delivery
from kinoray.media.frames import filtered, to_rgb
from kinoray.media.pictures import fit
from kinoray.media.threads import mapped
from kinoray.media.video import ACCURATE, frame_rate

Between = Callable[[np.ndarray, np.ndarray, float], np.ndarray]
"""Makes the frame that lies a share of the way from one frame to the next."""
Retiming = Literal["nearest", "blend", "motion"] | Between
_Stretch = tuple[list[np.ndarray], Fraction, int]
"""Frames, how far into the first of them the new ones start, and how many those are."""

_BLOCK = 16
_MOTION = "mi_mode=mci:scd=none"
"""A take is one shot, and looking for cuts takes a fast start for one."""
_STRETCH = 8
"""The frames, new or given, that a thread has at a time. FFmpeg's filter uses one core."""
_TICK = Fraction(1, 1_000_000)


def conform_frames(
    frames: Iterable[np.ndarray],
    fps: float,
    to: Delivery,
    start: float | Fraction = 0,
    retiming: Retiming = "nearest",
    enlarge: Callable[[np.ndarray], np.ndarray] | None = None,
    threads: int = 1,
) -> Iterator[np.ndarray]:
    """From `start` seconds on, as `to` has them. Each is uint8 [height, width, 3].

    They are scaled and cropped as pictures are, after `enlarge` if that is given. If they run out,
    the last is held.
    """

    def fitted(run: tuple[np.ndarray, int]) -> Iterator[np.ndarray]:
        return repeat(np.asarray(fit(Image.fromarray(run[0]), to.width, to.height)), run[1])

    def sized(frames: Iterable[np.ndarray], only_larger: bool) -> Iterator[np.ndarray]:
        def is_wrong(levels: np.ndarray) -> bool:
            height, width, _ = levels.shape
            larger = width * height > to.width * to.height and not enlarge
            return larger or not (only_larger or (width, height) == (to.width, to.height))

        for wrong, alike in groupby(frames, is_wrong):
            if not wrong:
                yield from alike
                continue
            runs = ((next(same), 1 + sum(1 for _ in same)) for _, same in groupby(alike, id))
            runs = ((enlarge(levels) if enlarge else levels, count) for levels, count in runs)
            yield from chain.from_iterable(mapped(fitted, runs, threads))

    # Retiming costs by the pixel, so it is done at the smaller of the two sizes.
    retimed = retime(sized(frames, True), fps, to.fps, to.num_frames, start, retiming, threads)
    return sized(retimed, False)


def retime(
    frames: Iterable[np.ndarray],
    fps: float,
    to_fps: float,
    count: int,
    start: float | Fraction = 0,
    retiming: Retiming = "nearest",
    threads: int = 1,
) -> Iterator[np.ndarray]:
    """`count` frames at `to_fps`, from `start` seconds on. The speed of the motion is kept."""
    rate, to_rate = frame_rate(fps), frame_rate(to_fps)
    first = Fraction(start) * rate
    if abs(first - round(first)) < rate / 1000:  # People give times in milliseconds.
        first = Fraction(round(first))
    held, step = islice(_held(frames), math.floor(first), None), rate / to_rate
    first %= 1
    if retiming == "motion" and (first or step % 1):

        def moved(stretch: _Stretch) -> list[np.ndarray]:
            given, first, count = stretch
            return list(islice(_by_motion(_held(given), rate, to_rate, first), count))

        return chain.from_iterable(mapped(moved, _stretches(held, first, step, count), threads))
    between = retiming if callable(retiming) else blend if retiming == "blend" else _nearest
    return _sampled(held, (first + index * step for index in range(count)), between)


def blend(one: np.ndarray, other: np.ndarray, share: float) -> np.ndarray:
    weight = round(share * 256)
    mixed = one.astype(np.uint16) * (256 - weight) + other.astype(np.uint16) * weight
    return ((mixed + 128) >> 8).astype(np.uint8)


def _nearest(one: np.ndarray, other: np.ndarray, share: float) -> np.ndarray:
    return other if share > 0.5 else one


def _held(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    levels = None
    for levels in frames:
        yield levels
    if levels is None:
        raise KinorayError("there are no frames to retime")
    while True:
        yield levels


def _sampled(
    frames: Iterator[np.ndarray], positions: Iterable[Fraction], between: Between
) -> Iterator[np.ndarray]:
    index, earlier, later = -1, np.empty(0), np.empty(0)
    for position in positions:
        while index < position:
            index, earlier, later = index + 1, later, next(frames)
        exact = index == position or earlier is later
        yield later if exact else between(earlier, later, float(position % 1))


def _stretches(
    frames: Iterator[np.ndarray], first: Fraction, step: Fraction, count: int
) -> Iterator[_Stretch]:
    start, given = 0, list[np.ndarray]()
    most = math.ceil(_STRETCH / max(step, Fraction(1)))
    for done in range(0, count, most):
        own, position = min(most, count - done), first + done * step
        passed, start = math.floor(position) - start, math.floor(position)
        needed = math.floor(position + (own - 1) * step) + 2 - start
        given = list(islice(chain(given, frames), passed, passed + needed))
        yield given, position % 1, own


def _by_motion(
    frames: Iterator[np.ndarray], rate: Fraction, to_rate: Fraction, first: Fraction
) -> Iterator[np.ndarray]:
    """FFmpeg's filter makes frames at whole multiples of the new frame time, so one is `first`."""
    lead = math.ceil(first / rate * to_rate)
    inward, outward = VideoReformatter(), VideoReformatter()
    height = width = 0

    def given() -> Iterator[av.VideoFrame]:
        nonlocal height, width
        for index, levels in enumerate(frames):
            height, width, _ = levels.shape
            # It follows motion only in whole blocks, and needs two of them each way.
            margins = [(0, max(-side % _BLOCK, 2 * _BLOCK - side)) for side in (height, width)]
            frame = inward.reformat(
                av.VideoFrame.from_ndarray(np.pad(levels, [*margins, (0, 0)], "edge"), "rgb24"),
                format="yuv444p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.JPEG,
                interpolation=ACCURATE,
            )
            frame.pts = round(((index - first) / rate + lead / to_rate) / _TICK)
            frame.time_base = _TICK
            yield frame

    for frame in filtered(given(), "minterpolate", f"fps={to_rate}:{_MOTION}"):
        if frame.pts is not None and frame.pts >= lead:
            yield to_rgb(frame, outward)[:height, :width]
