"""Runs independent simulations on several cores."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any, TypeVar

from simfront.garbage import collect_rarely

_Result = TypeVar("_Result")
_Runner = Callable[[Callable[[], _Result]], _Result]  # It runs a task somewhere.
_IDLE_S = 10  # after which a worker ends, even if its parent was killed
_MOST_WORKERS = 3  # Each needs as much memory as the run itself.
_started: list[Any] = []  # the pool that `started_early` holds


def run_all(tasks: Sequence[Callable[[], _Result]], report: Callable[[float], None], *, share: bool) -> list[_Result]:
    """Return each task's result, and `report` the share that is done.

    With `share`, worker processes take tasks too. They only ever save time: this process does whatever they fail to.
    """
    waiting, results = deque(range(len(tasks))), dict[int, _Result]()

    def take(run: _Runner[_Result]) -> None:
        while (at := _next(waiting)) is not None:
            results[at] = run(tasks[at])

    def run_here(task: Callable[[], _Result]) -> _Result:
        report(len(results) / len(tasks))
        return task()

    with _workers(_worker_count() if share else 0, take):
        take(run_here)
    return [results[at] if at in results else run_here(task) for at, task in enumerate(tasks)]


@contextmanager
def started_early() -> Iterator[None]:
    """Start the workers for a `run_all` inside the block, so that they import simfront while this process is busy."""
    with _pool(_worker_count()) as pool:
        _started.append(pool)
        try:
            yield
        finally:
            _started.clear()


def _worker_count() -> int:
    return int(min(import_module("loky").cpu_count() - 1, _MOST_WORKERS))


@contextmanager
def _pool(count: int) -> Iterator[Any]:
    """Yield a pool whose workers are starting, or None."""
    pool = None
    try:
        with suppress(OSError):  # Some systems have no semaphores.
            if count:
                pool = import_module("loky").ProcessPoolExecutor(count, timeout=_IDLE_S, initializer=_set_up)
                pool.submit(int)
        yield pool
    finally:
        if pool:
            pool.shutdown(kill_workers=True)


def _next(waiting: deque[int]) -> int | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


@contextmanager
def _workers(count: int, take: Callable[[_Runner[_Result]], None]) -> Iterator[None]:
    """Have each worker take tasks as soon as it has started. At the end, wait for the tasks that they are on."""

    def feed() -> None:
        with suppress(Exception):  # such as a plug-in that cannot be pickled, or a worker that is killed
            pool.submit(int).result()
            take(lambda task: pool.submit(task).result())

    with nullcontext(_started[0]) if _started else _pool(count) as pool:
        feeders = [threading.Thread(target=feed, daemon=True) for _ in range(count if pool else 0)]
        for feeder in feeders:
            feeder.start()
        yield
        for feeder in feeders:
            feeder.join()


def _set_up() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    collect_rarely()
    import_module("simfront.runner.execute")
