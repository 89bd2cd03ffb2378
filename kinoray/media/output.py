"""One output's files, written while its frames are still being decoded, and read back."""

import json
import shutil
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from pydantic import ValidationError

from kinoray.errors import KinorayError, Refusal
from kinoray.media.contact import Contacts
from kinoray.media.delivery import Delivery, source_of
from kinoray.media.sound import (
    AnySound,
    Sound,
    SoundPieces,
    Spool,
    conform,
    conform_sound,
    write_wav,
)
from kinoray.media.stills import comment, encode_still, open_stills, zip_writer
from kinoray.media.video import ENCODINGS, frame_rate, read_video, video_writer
from kinoray.models.request import Plan

__all__ = [
    "Sound",
    "check_output",
    "main_variant",
    "media_type",
    "read_frames",
    "read_take",
    "write_output",
]

_MEDIA_TYPES = {
    "mp4": "video/mp4",
    "mov": "video/quicktime",
    "webm": "video/webm",
    "zip": "application/zip",
    "wav": "audio/wav",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "jpg": "image/jpeg",
    "webp": "image/webp",
}
_RUNS_AHEAD = 2
"""How many decoded runs of frames may be with the encoder while the next one is decoded."""


def main_variant(plan: Plan | Delivery) -> str:
    """The variant that holds the result itself: `video` or `image`."""
    return plan.kind


def media_type(path: Path | str) -> str:
    return _MEDIA_TYPES.get(_extension(path), "application/octet-stream")


def check_output(plan: Plan | Delivery) -> None:
    """Refuse a plan that its format cannot hold, before any work is spent on it."""
    encoding = ENCODINGS.get(plan.output_format)
    if encoding is None:
        return
    if plan.width % 2 or plan.height % 2:
        raise Refusal(
            f"{plan.output_format} needs an even width and height; or use `output_format` png",
            param="size",
        )
    if plan.audio_sample_rate is not None:
        rates = av.Codec(encoding.sound_codec, "w").audio_rates
        if rates and plan.audio_sample_rate not in rates:
            listed = ", ".join(str(rate) for rate in sorted(rates) if rate >= 8000)
            raise Refusal(
                f"`audio_sample_rate` for {plan.output_format} is one of {listed}; "
                "`output_format` mov and png take any rate",
                param="audio_sample_rate",
            )


def write_output(
    folder: Path, plan: Plan, frames: Iterable[np.ndarray], sound: AnySound | None
) -> dict[str, Path]:
    """Write every file of one output, or none, and name them by variant.

    `frames` are uint8 runs of [frames, height, width, 3], as `plan.delivered` has them. They are
    drawn on the caller's thread and encoded on another, so a run must not be overwritten once it is
    handed over.
    """
    to = plan if plan.finish is None else Delivery.of(plan)
    check_output(to)
    silent = sound is None or (isinstance(sound, Sound) and not sound.samples.size)
    if plan.audio_sample_rate is not None and silent:
        raise KinorayError(f"{plan.model} made no sound, though the job was planned with it")
    return write_files(folder, to, frames, sound, take_of(plan))


def write_files(
    folder: Path,
    plan: Plan | Delivery,
    frames: Iterable[np.ndarray],
    sound: AnySound | None,
    take: str,
) -> dict[str, Path]:
    """As `write_output`, for files that need not be a plan's. `take` is their ASCII comment.

    All the sound is drawn before the first frame.
    """
    check_output(plan)
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".writing-", dir=folder) as scratch:
        files = {variant: Path(scratch, name) for variant, name in _names(plan).items()}
        _write(files, plan, frames, _conformed(plan, sound, Path(scratch, "samples")), take)
        return {variant: path.replace(folder / path.name) for variant, path in files.items()}


def take_of(plan: Plan) -> str:
    if plan.embed_prompt is False:
        plan = plan.model_copy(update={"prompt": "", "negative_prompt": ""})
    # JSON's escapes keep it ASCII, the only text that all of these formats agree on.
    return json.dumps(plan.model_dump(mode="json", exclude={"warnings"}))


def read_take(path: Path | str) -> Plan:
    """The plan that made a video, a picture, a zip of frames or a WAV file."""
    if _extension(path) in (*ENCODINGS, "wav"):
        with av.open(Path(path)) as container:
            take = container.metadata.get("comment") or container.metadata.get("COMMENT")
    else:
        take = next(map(comment, open_stills(Path(path))), None)
    try:
        return Plan.model_validate_json(take or "")
    except ValidationError:
        raise Refusal(f"{Path(path).name} does not hold the parameters of a take") from None


def read_frames(path: Path | str) -> np.ndarray:
    """A video, picture or zip of frames as uint8 RGB, [frames, height, width, 3]."""
    if _extension(path) in ENCODINGS:
        return np.stack(list(read_video(Path(path))))
    return np.stack([np.asarray(still.convert("RGB")) for still in open_stills(Path(path))])


def _extension(path: Path | str) -> str:
    return Path(path).suffix.lower().removeprefix(".")


def _conformed(plan: Plan | Delivery, sound: AnySound | None, spool: Path) -> AnySound | None:
    rate, seconds = plan.audio_sample_rate, float(plan.num_frames / frame_rate(plan.fps))
    if rate is None:
        return None
    if sound is None:
        raise KinorayError("there is no sound for a file that should have it")
    if isinstance(sound, Sound):
        return conform(sound, rate, seconds, plan.sound_duration)
    sound = conform_sound(sound, rate, seconds, audible_seconds=plan.sound_duration)
    return SoundPieces(Spool(spool, sound), rate, sound.channels)  # Two files need the pieces.


def _names(plan: Plan | Delivery) -> dict[str, str]:
    if plan.kind == "image":
        names = {"image": f"image.{plan.output_format}"}
    else:
        extension = "zip" if plan.output_format == "png" else plan.output_format
        names = {"video": f"video.{extension}", "spritesheet": "spritesheet.jpg"}
    if plan.audio_sample_rate is not None:
        names["audio"] = "audio.wav"
    return names | {"thumbnail": "thumbnail.webp", "last_frame": "last_frame.png"}


def _write(
    files: dict[str, Path],
    plan: Plan | Delivery,
    frames: Iterable[np.ndarray],
    sound: AnySound | None,
    take: str,
) -> None:
    source = source_of(plan)
    contacts = Contacts(plan.num_frames, source)
    if sound:
        write_wav(files["audio"], sound, take, source)

    def finish_stills(last: np.ndarray) -> None:
        if plan.kind == "image" and plan.output_format == "png":
            shutil.copyfile(files["image"], files["last_frame"])
        else:
            files["last_frame"].write_bytes(encode_still(last, "png", take, source=source))
        contacts.write_thumbnail(files["thumbnail"])
        if plan.kind == "video":
            contacts.write_spritesheet(files["spritesheet"])

    stills: list[Future[None]] = []
    with ThreadPoolExecutor(1) as beside, _main_writer(files, plan, sound, take) as write:

        def consume(start: int, run: np.ndarray) -> None:
            for index, levels in enumerate(run, start):
                write(index, levels)
                contacts.see(index, levels)
                if index == plan.num_frames - 1:  # The encoder has yet to empty its queue.
                    stills.append(beside.submit(finish_stills, levels))

        _overlap(plan, frames, consume)
    stills[0].result()


def _main_writer(
    files: dict[str, Path], plan: Plan | Delivery, sound: AnySound | None, take: str
) -> AbstractContextManager[Callable[[int, np.ndarray], object]]:
    path, format, source = files[main_variant(plan)], plan.output_format, source_of(plan)
    if plan.kind == "image":
        quality = plan.output_compression
        return nullcontext(
            lambda _, levels: path.write_bytes(encode_still(levels, format, take, quality, source))
        )
    if format == "png":
        fps = None if isinstance(plan, Plan) else plan.fps
        return zip_writer(path, files.get("audio"), take, fps, source)
    return video_writer(path, plan, sound, take)


def _overlap(
    plan: Plan | Delivery, frames: Iterable[np.ndarray], consume: Callable[[int, np.ndarray], None]
) -> None:
    """Hand each run to a worker, in order, and hold the decoder to the plan."""
    worker = ThreadPoolExecutor(1, thread_name_prefix="kinoray-encode")
    pending: deque[Future[None]] = deque()
    count = 0
    try:
        for run in frames:
            if run.dtype != np.uint8 or run.shape[1:] != (plan.height, plan.width, 3):
                raise KinorayError(
                    f"the decoder gave {run.dtype} frames of shape {run.shape[1:]}, "
                    f"not uint8 of {(plan.height, plan.width, 3)}"
                )
            if count + len(run) > plan.num_frames:
                raise KinorayError(f"the decoder gave more than {plan.num_frames} frames")
            while pending and (pending[0].done() or len(pending) >= _RUNS_AHEAD):
                pending.popleft().result()
            pending.append(worker.submit(consume, count, run))
            count += len(run)
        for future in pending:
            future.result()
    finally:
        worker.shutdown(cancel_futures=True)
    if count < plan.num_frames:
        raise KinorayError(f"the decoder gave only {count} of {plan.num_frames} frames")
