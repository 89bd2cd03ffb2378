import pytest

from benchmarks.backlog import busy_share


@pytest.mark.parametrize(
    ("spans", "share"),
    [
        ([(10, 14), (15, 20)], 0.9),
        ([(0, 4), (0, 4), (0, 4), (6, 8)], 0.75),
        ([(0, 8), (1, 2), (3, 4), (9, 10)], 0.9),
    ],
    ids=["in turn", "one pass for three", "short ones inside a long one"],
)
def test_time_that_jobs_share_counts_once(spans, share):
    assert busy_share(spans) == pytest.approx(share)
