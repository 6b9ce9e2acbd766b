"""Reports the progress of long work on standard error. Work of under two seconds shows nothing."""

import math
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import rich.progress

_Part = TypeVar("_Part")
_QUIET_S = 2.0
_LOG_EVERY_S = 5.0
_LEAST_SHARE, _LEAST_S = 0.01, 30.0  # A pace counts once it has been seen over either.


class Progress:
    """A progress reporter: a bar on a terminal, and an occasional line in a log or a notebook."""

    def __init__(self, *, enabled: bool = True) -> None:
        self._enabled = enabled and sys.stderr is not None
        self._due_s = time.monotonic() + _QUIET_S
        self._bar: rich.progress.Progress | None = None
        self._first_reports: dict[str, tuple[float, float]] = {}  # of each activity: the time, and the share done

    def say(self, text: str) -> None:
        """Announce other work, such as compiling. Its time is not to count in any activity's pace."""
        self._first_reports.clear()
        self._print(text)

    def _print(self, text: str) -> None:
        if self._enabled:
            with suppress(OSError):  # A full log is no reason to lose the work.
                print(f"simfront: {text}", file=sys.stderr, flush=True)

    def update(self, activity: str, done: float) -> None:
        """Report that the share `done`, from 0 to 1, of an activity is over."""
        if not self._enabled:
            return
        description = self._describe(activity, done)
        if time.monotonic() < self._due_s:
            return
        if sys.stderr.isatty():
            bar = self._bar or self._open_bar()
            bar.update(bar.task_ids[0], description=description, completed=done)
        else:
            self._due_s = time.monotonic() + _LOG_EVERY_S
            self._print(f"{description}, {done:.0%}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _describe(self, activity: str, done: float) -> str:
        """Name an activity, with the time that it has left at its pace so far, if it has one. It may begin again."""
        now_s = time.monotonic()
        since_s, first = self._first_reports.get(activity, (now_s, done))
        if done <= first:
            self._first_reports[activity] = (since_s if done == first else now_s), done
            return activity
        if done - first < _LEAST_SHARE and now_s - since_s < _LEAST_S:
            return activity
        return f"{activity} (about {_rounded((now_s - since_s) * (1 - done) / (done - first))} left)"

    def _open_bar(self) -> "rich.progress.Progress":
        import rich.console
        import rich.progress

        columns = rich.progress.Progress.get_default_columns()[:-1]  # without its own estimate, which spans activities
        self._bar = rich.progress.Progress(*columns, console=rich.console.Console(stderr=True), transient=True)
        self._bar.add_task("", total=1)
        self._bar.start()
        return self._bar


class Parts:
    """Reports an activity that has parts of unequal sizes, each of which may report on itself."""

    def __init__(self, progress: Progress, activity: str) -> None:
        self._progress, self._activity = progress, activity
        self._done = self._present = 0.0  # shares of the whole

    def each(self, parts: Collection[_Part], size: Callable[[_Part], float]) -> Iterator[_Part]:
        self._done, total = 0.0, sum(map(size, parts))
        for part in parts:
            self._present = size(part) / total
            self.update(0.0)
            yield part
            self._done += self._present

    def update(self, done: float) -> None:
        """Report that a share of the present part is over."""
        self._progress.update(self._activity, self._done + done * self._present)


def _rounded(time_s: float) -> str:
    """Give a time no more exactly than an estimate deserves.

    >>> _rounded(0.2), _rounded(42.3), _rounded(400), _rounded(9000)
    ('1 s', '43 s', '7 min', '2.5 h')
    """
    if time_s < 100:
        return f"{math.ceil(time_s)} s"
    return f"{time_s / 60:.0f} min" if time_s < 6000 else f"{time_s / 3600:.1f} h"
