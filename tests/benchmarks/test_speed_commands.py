"""The working day and `turbo`, rehearsed on a CPU."""

import pytest

from tests.benchmarks.test_commands import rows

pytestmark = pytest.mark.slow


def test_the_working_day_reports_every_row():
    _, *found = rows("benchmarks.working_day", "--tiny", "--repeats=1")
    assert len(found) == 19 and all(any(map(str.isdigit, row[1])) for row in found)


def test_speed_times_turbo_beside_diffusers_with_as_many_steps_skipped():
    options = "--baselines=1", "--turbo", "--whole-turbo", "--profile"
    _, stock, less, *_, foreseen, turbo = rows("benchmarks.speed", "tiny-anima:1:20", *options)
    assert (less[1], turbo[1]) == ("stock diffusers, less 55% of its steps", "turbo")
    assert foreseen[1] == "turbo, extrapolated" and float(foreseen[7]) > 0
    assert float(less[2]) < float(stock[2].split()[0])


def test_turbo_keeps_its_bounds_on_demo():
    _, turbo, cut = rows("benchmarks.turbo", "--count=3", "--compared=3")
    assert float(turbo[1]) > float(cut[1])
