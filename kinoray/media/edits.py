"""A list of shots, laid out in whole frames of one size and rate."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from kinoray.errors import Refusal
from kinoray.media.containers import Source
from kinoray.media.delivery import Delivery
from kinoray.media.inputs import describe_clip, sound_seconds
from kinoray.media.retime import Retiming
from kinoray.media.video import frame_rate
from kinoray.models.inputs import VideoInfo
from kinoray.models.request import OutputFormat, Plan

MAX_FADE_SECONDS = 10
COLLECT_EVERY = 16
"""Shots. PyAV's filters are cycles, and hold buffers that Python's collector does not weigh."""

Lazy = Callable[[], Path]
"""Fetches a file. It is called each time that the file is opened, so it need not keep it."""


@dataclass(frozen=True)
class Shot:
    source: Source | Lazy | Plan
    """A plan stands for a take that is not made yet. It can be laid out, but not joined."""
    start: float = 0.0
    end: float | None = None
    fade: float = 0.0
    """For this many seconds it overlaps the shot before, in a cross-fade. Zero is a cut."""
    follows: bool = False
    """Whether its first frame is the last of the clip before. A cut then shows that frame once."""
    name: str = ""
    notes: Mapping[str, str] = field(default_factory=dict)
    """They go into the timeline."""


@dataclass(frozen=True)
class Placed:
    """A shot, counted in frames of the film."""

    shot: Shot
    clip: VideoInfo
    length: int
    """Of the whole clip."""
    first: int
    """Its in point, within the clip."""
    count: int
    fade: int
    at: int
    """Where in the film it begins, or begins to fade in."""


@dataclass(frozen=True)
class Edit:
    delivery: Delivery
    shots: tuple[Placed, ...]
    track: Source | Lazy | Plan | None
    keep_sound: bool
    retiming: Retiming

    @property
    def rate(self) -> Fraction:
        return frame_rate(self.delivery.fps)

    def with_fades(self) -> Iterator[tuple[Placed, int]]:
        """Each shot, with how many of its last frames the next one overlaps."""
        return zip(self.shots, [*(each.fade for each in self.shots[1:]), 0], strict=True)


def lay_out(
    shots: Sequence[Shot],
    *,
    size: tuple[int, int] | None = None,
    fps: float | None = None,
    output_format: OutputFormat = "mp4",
    audio_sample_rate: int = 48_000,
    track: Source | Lazy | Plan | None = None,
    keep_sound: bool = True,
    retiming: Retiming = "nearest",
) -> Edit:
    """Check every file and time. The size and the rate are the first shot's, unless given.

    `track` plays from the film's start, over the shots' own sound unless `keep_sound` is false.
    """
    if not shots:
        raise Refusal("a sequence needs at least one shot", param="shots")
    placed: list[Placed] = []
    for index, shot in enumerate(shots):
        with blaming(index, shot):
            clip = describe_clip(fetched(shot.source), math.inf)
            size = size or (clip.width + clip.width % 2, clip.height + clip.height % 2)
            fps = fps or clip.fps
            placed.append(_place(shot, clip, frame_rate(fps), placed[-1] if placed else None))
    if track is not None:
        try:
            sound_seconds(fetched(track), math.inf)
        except Refusal as error:
            raise Refusal(f"the sound track: {error.message}", param="track") from None
    heard = track is not None or (keep_sound and any(each.clip.has_sound for each in placed))
    assert size and fps
    count = placed[-1].at + placed[-1].count
    delivery = Delivery(*size, fps, count, output_format, audio_sample_rate if heard else None)
    return Edit(delivery, tuple(placed), track, keep_sound, retiming)


def fetched(source: Source | Lazy | Plan) -> Source | Plan:
    return source() if callable(source) else source


@contextmanager
def blaming(index: int, shot: Shot) -> Iterator[None]:
    """Around any work on a shot. It names the shot in a refusal, and frees what others left."""
    if index % COLLECT_EVERY == COLLECT_EVERY - 1:
        gc.collect()
    try:
        yield
    except Refusal as error:
        named = f"shot {index + 1}" + (f" ({shot.name})" if shot.name else "")
        raise Refusal(
            f"{named}: {error.message}", param=f"shots.{index}", code=error.code
        ) from None


def _place(shot: Shot, clip: VideoInfo, rate: Fraction, before: Placed | None) -> Placed:
    end = clip.seconds if shot.end is None else shot.end
    if not 0 <= shot.start < end <= clip.seconds + 0.5 / clip.fps:
        raise Refusal(
            f"{shot.start:g} to {end:g} seconds is not a part of its {clip.seconds:.6g} seconds"
        )
    if not 0 <= shot.fade <= MAX_FADE_SECONDS:
        raise Refusal(f"a cross-fade lasts at most {MAX_FADE_SECONDS} seconds")
    if shot.fade and before is None:
        raise Refusal("there is no shot before it to fade from")
    length = max(1, _frames(clip.seconds, rate))
    first, last = _frames(shot.start, rate), length if shot.end is None else _frames(end, rate)
    fade = max(2, _frames(shot.fade, rate)) if shot.fade else 0
    seen = before is not None and before.first + before.count >= before.length
    if shot.follows and seen and not first and not fade:
        first = math.ceil(rate / frame_rate(clip.fps))
    if last <= first:
        raise Refusal(f"it is shorter than one frame at {float(rate):.5g} frames a second")
    if before and fade > min(last - first, before.count - before.fade):
        raise Refusal(
            f"its cross-fade of {shot.fade:g} seconds is longer than it, "
            "or than what the shot before has left"
        )
    at = before.at + before.count - fade if before else 0
    return Placed(shot, clip, max(length, last), first, last - first, fade, at)


def _frames(seconds: float, rate: Fraction) -> int:
    """Halves round up, so that ranges of one length give one count."""
    return math.floor(seconds * rate + 0.500001)
