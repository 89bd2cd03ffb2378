from itertools import count, islice
from time import sleep

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from kinoray.media.clips import read_frames
from kinoray.media.delivery import Delivery
from kinoray.media.inputs import describe_clip
from kinoray.media.output import write_files
from kinoray.media.pictures import fit
from kinoray.media.retime import conform_frames, retime
from kinoray.media.sound import Sound, SoundPieces, conform, conform_sound
from kinoray.media.threads import mapped
from kinoray.media.tracks import read_sound
from kinoray.media.video import frame_rate
from tests.media.making import chirp, numbered, numbers_of

RATES = st.sampled_from([8, 12, 16, 23.976, 24, 25, 29.97, 30, 60])
TEXTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 30, 3), np.uint8))


def greys(levels):
    return [np.full((2, 2, 3), level, np.uint8) for level in levels]


def panning(fps, frames, start=0.0):
    """A view that moves by 240 pixels a second."""
    wide = np.asarray(TEXTURE.resize((360, 72), Image.Resampling.BICUBIC))
    return [wide[:, round(240 * (start + i / fps)) :][:, :100] for i in range(frames)]


@given(RATES, RATES, st.integers(1, 25), st.integers(1, 40), st.integers(0, 8))
def test_each_frame_is_from_its_own_time(fps, to_fps, given, wanted, tenths):
    times = tenths / 10 + np.arange(wanted) / float(frame_rate(to_fps))
    levels = (times * float(frame_rate(fps))).clip(max=given - 1) * 10
    for retiming, tolerance in [("nearest", 5.5), ("blend", 1)]:
        made = retime(greys(range(0, given * 10, 10)), fps, to_fps, wanted, tenths / 10, retiming)
        assert [frame[0, 0, 0] for frame in made] == pytest.approx(levels, abs=tolerance)


@pytest.mark.parametrize("start", [0, 1 / 48, 13 / 48])
def test_motion_interpolation_is_nearer_the_truth_than_blending(start):
    truth = np.array(panning(24, 9, start), int)[:, :, 24:-24]
    errors = {}
    for retiming in ("nearest", "blend", "motion"):
        made = np.array(list(retime(panning(16, 12), 16, 24, 9, start, retiming)))
        errors[retiming] = np.abs(made[:, :, 24:-24] - truth).mean()
    assert errors["motion"] * 2 < errors["blend"] < errors["nearest"]


@pytest.mark.parametrize("retiming", ["nearest", "blend", "motion"])
def test_the_last_frame_is_held_and_endless_frames_are_drawn_as_needed(retiming):
    made = list(retime(greys([10, 90]), 16, 24, 6, 0, retiming))
    assert [frame[0, 0, 0] for frame in made[2:]] == [90] * 4
    drawn = count()
    assert len(list(retime((greys([9])[0] for _ in drawn), 16, 24, 30, 0, retiming))) == 30
    assert next(drawn) <= 24


@given(RATES, RATES, st.integers(0, 8))
@settings(max_examples=20)
def test_motion_keeps_time_across_its_stretches_in_any_number_of_threads(fps, to_fps, tenths):
    times = tenths / 10 + np.arange(20) / float(frame_rate(to_fps))
    levels = (times * float(frame_rate(fps))).clip(max=24) * 10
    alone, together = (
        np.array(list(retime(greys(range(0, 250, 10)), fps, to_fps, 20, tenths / 10, "motion", n)))
        for n in (1, 3)
    )
    assert alone[:, 0, 0, 0] == pytest.approx(levels, abs=2) and (alone == together).all()


def test_threads_keep_the_order_and_draw_only_a_few_ahead():
    drawn = count()
    made = mapped(lambda number: sleep(0.01 * (number % 2)) or number, drawn, 3)
    assert list(islice(made, 10)) == list(range(10)) and next(drawn) == 13


def test_a_network_can_make_the_frames_between():
    asked = []

    def between(one, other, share):
        asked.append((one[0, 0, 0], other[0, 0, 0], round(share * 3)))
        return greys([99])[0]

    made = retime(greys([1, 2, 3]), 16, 24, 4, 0, between)
    assert [frame[0, 0, 0] for frame in made] == [1, 99, 99, 3]
    assert asked == [(1, 2, 2), (2, 3, 1)]


def test_a_grids_margin_is_cropped_and_other_sizes_are_scaled():
    frames = np.random.default_rng(0).integers(0, 256, (5, 72, 96, 3), np.uint8)
    cropped = conform_frames(frames, 25, Delivery(96, 64, 25, 3), start=0.04)
    assert np.array_equal(list(cropped), frames[1:4, 4:68])
    for size in [(160, 90), (32, 32)]:
        (made,) = conform_frames(frames, 25, Delivery(*size, 25, 1))
        assert np.array_equal(made, fit(Image.fromarray(frames[0]), *size))


def test_sound_in_pieces_is_conformed_as_the_whole_is():
    samples = chirp(1, 24_000, 2)
    pieces = SoundPieces(iter(np.array_split(samples, 17, axis=1)), 24_000, 2)
    made = np.hstack(list(conform_sound(pieces, 44_100, 1.0, start=0.5).pieces))
    assert np.array_equal(
        made, conform(Sound(samples, 24_000), 44_100, 1.5, None).samples[:, 22_050:]
    )
    assert np.abs(made[:, :22_000] - chirp(1, 44_100, 2)[:, 22_050:44_050]).max() < 0.002


@pytest.mark.parametrize("format", ["mp4", "mov", "webm", "png"])
def test_a_file_has_exactly_what_its_delivery_names(tmp_path, format):
    to = Delivery(256, 60, 25, 20, format, 48_000)
    frames = (each[None] for each in conform_frames(numbered(range(17)), 16, to, start=0.125))
    pieces = SoundPieces(iter(np.array_split(chirp(17 / 16, 24_000), 9, axis=1)), 24_000, 1)
    files = write_files(tmp_path, to, frames, conform_sound(pieces, 48_000, 0.8, 0.125), "")
    clip = describe_clip(files["video"])
    assert (clip.width, clip.height, clip.fps, clip.seconds) == (256, 60, 25, 0.8)
    shown = numbers_of(read_frames(files["video"], 0, 20, 25, (256, 60)))
    assert shown == [round(2 + index * 16 / 25) for index in range(20)]
    for variant in ("video", "audio"):
        heard = read_sound(files[variant], 0, 0.8, 48_000, 1)
        assert np.abs(heard - chirp(1, 48_000)[:, 6000:44_400]).mean() < 0.02
    assert sorted(tmp_path.iterdir()) == sorted(files.values())
