"""Sharing tasks with worker processes. The first task holds this process up until a worker has done the second."""

import multiprocessing
import os
import time
from functools import partial
from pathlib import Path

import loky
import pytest

from simfront.analysis.side_by_side import run_all, started_early


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)


def tasks(second):
    mark = Path("started").absolute()

    def wait():
        deadline = time.monotonic() + 120
        while not mark.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        return os.getpid()

    return [wait, lambda: mark.touch() or second()]


def test_a_worker_takes_a_task_and_the_results_keep_their_order():
    first, second = run_all(tasks(os.getpid), lambda _: None, share=True)
    assert first == os.getpid() != second


def test_the_task_of_a_worker_that_dies_is_done_here():
    own = os.getpid()
    die_elsewhere = partial(lambda own: own if os.getpid() == own else os._exit(1), own)
    assert run_all(tasks(die_elsewhere), lambda _: None, share=True) == [own, own]


def test_a_worker_that_started_early_takes_the_tasks_and_ends_with_the_block():
    before = set(multiprocessing.active_children())
    with started_early():
        (worker,) = set(multiprocessing.active_children()) - before
        assert run_all(tasks(os.getpid), lambda _: None, share=True) == [os.getpid(), worker.pid]
    assert not worker.is_alive()
