import pytest

from benchmarks.backlog import busy_share, denoising

OF_TWO = "2.00 s, its share of a batch of 2"


@pytest.mark.parametrize(
    ("ends", "share"),
    [
        ([(14, "4.00 s"), (20, "5.00 s")], 0.9),
        ([(14, OF_TWO), (14, OF_TWO), (18, "2.00 s")], 0.75),
    ],
    ids=["in turn", "two in one pass"],
)
def test_the_busy_share_counts_each_pass_whole_and_once(ends, share):
    ids = [f"job_{index}" for index in range(len(ends))]
    log = "\n".join(
        f"INFO 2026-01-01 00:00:{second},000 replica -- {job_id}: denoiser denoise took {took}"
        for job_id, (second, took) in zip(ids, ends, strict=True)
    )
    assert busy_share(denoising(log, ids)) == pytest.approx(share)
    assert denoising(log, [*ids, "job_waiting"]) == []
