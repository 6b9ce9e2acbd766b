import numpy as np
import pytest

import simfront as sf
from simfront import progress
from simfront.cluster.routing import router
from simfront.collectives import in_pieces


def test_the_time_left_follows_each_activity_s_own_pace(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    reporter = progress.Progress()
    reports = [(1, "a", 0.2), (11, "a", 0.4), (20, "b", 0.0), (80, "b", 0.1), (90, "a", 0.0), (100, "a", 0.5)]
    for clock[0], activity, done in reports:
        reporter.update(activity, done)
    assert capsys.readouterr().err.replace("simfront: ", "").splitlines() == [
        "a (about 30 s left), 40%",
        "b, 0%",
        "b (about 9 min left), 10%",
        "a, 0%",
        "a (about 10 s left), 50%",
    ]


def test_a_pace_is_not_judged_by_the_first_moments(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    reporter = progress.Progress()
    for clock[0], done in [(0, 0.0), (3, 0.0001), (36, 0.006)]:
        reporter.update("a", done)
    assert capsys.readouterr().err.splitlines() == ["simfront: a, 0%", "simfront: a (about 99 min left), 1%"]


@pytest.mark.parametrize("routing", ["ecmp", "balanced"])
def test_a_large_all_to_all_reports_as_it_is_routed(monkeypatch, routing):
    """It has nearly all of the job's pairs of GPUs, and so nearly all of the routing."""
    shares = []
    monkeypatch.setattr(in_pieces, "HOPS_AT_ONCE", 500)
    monkeypatch.setattr(router, "_BALANCED_AT_ONCE", 1000)
    monkeypatch.setattr(progress.Progress, "update", lambda _, what, done: what == "routing" and shares.append(done))
    job = sf.Job(layers=1, hidden=1024, heads=8, seq=1024, experts=64, top_k=2, expert_ffn=512, ep=64)
    sf.run(job, f"hpn-dual64:routing={routing}", draws=1)
    assert shares == sorted(shares)
    assert np.diff([0, *shares, 1]).max() < 0.2
