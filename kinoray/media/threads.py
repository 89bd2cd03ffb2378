"""Work on a stream of frames in several threads, without holding more than a few of them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Given = TypeVar("Given")
Made = TypeVar("Made")


def mapped(work: Callable[[Given], Made], items: Iterable[Given], threads: int) -> Iterator[Made]:
    """As `map`. The items are drawn on the caller's thread, and at most `threads` ahead."""
    if threads == 1:
        yield from map(work, items)
        return
    pending: deque[Future[Made]] = deque()
    with ThreadPoolExecutor(threads, thread_name_prefix="kinoray-frames") as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
