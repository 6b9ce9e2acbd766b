"""What a sweep tells without simulating: memory exactly, and times that no simulation beats."""

import itertools
import random

import pytest
from support.sweeps import SMALL

import simfront as sf
from simfront.collectives.nccl.algorithms import ALGORITHMS
from simfront.sweeps import work
from simfront.sweeps.lower_bounds import iteration
from simfront.sweeps.space import Space
from simfront.workload.job import SCHEDULES
from simfront.workload.program.from_job import job_program

CLUSTERS = [
    *("hpn16", "hpn-dual32:hosts_per_segment=2", "dcn16", "superpod16:nics_per_host=4", "railonly16", "pcie16"),
    *("ascend16", "spectrum16:routing=spray,nic=10G", "clos16:gpus_per_host=4,routing=balanced", "hpn12", "nvl16"),
    "spectrum32:hosts_per_segment=2,oversubscription=2",
]
CHOICES = {
    "tp": [1, 1, 2, 4],
    "pp": [1, 2, 2, 4],
    "vpp": [1, 1, 2],
    "cp": [1, 1, 2],
    "cp_mode": ["ring", "alltoall"],
    "experts": [0, 8],
    "ep": [1, 1, 2, 4, 8],
    "dispatch": ["alltoall", "deepep"],
    "expert_skew": [None, 0.5],
    "zero": [0, 1, 2, 3],
    "zero_group": [None, None, None, 2],
    "layers": [8, 9],
    "seq": [256, 2048],
    "global_batch": [16, 48],
    "recompute": ["none", "full", "norm,mlp"],
    "sequence_parallel": [True, True, False],
    "order": [None, None, "tp-cp-ep-pp-dp", "dp-tp-cp-ep-pp", "tp-pp-cp-ep-dp"],
    "phase": [*["train"] * 8, "prefill", "decode"],
    "lora_rank": [*[None] * 7, 8],
    "offload": [*[None] * 7, True],
    "tied_embeddings": [True, False],
    "profile": ["nccl", "nccl", "ideal"],
    "algorithm": [None] * 6 + list(ALGORITHMS),
    "placement": [*["packed"] * 7, "scattered"],
    "fault": [*["none"] * 10, "gpu:1:slow=1.1", "nic:0:rate=0.9@1ms"],
    "compute_efficiency": [1, 1, 1.5],
    "cluster": CLUSTERS,
}
CACHE = work.WorkerCache()
OVERLAPS = ("overlap_dp", "overlap_gather", "overlap_tp", "overlap_ep")


def bounds_and_result(axes):
    """Return a point's bounds and memory, and its simulation; or nothing, if it is not legal."""
    space = Space(sf.Job(**SMALL, top_k=2), axes, search=False)
    ((point, item),) = space.points()
    record = work._screen(item, CACHE)
    if record["status"] != "fits":
        return None
    result = sf.run(space.job_at(point), space.cluster_at(point), **space.options_at(point), progress=False)
    return record | work._tighten(item, CACHE), result


def legal_draw(rng, fixed):
    while True:
        axes = {name: rng.choice(values) for name, values in CHOICES.items()} | fixed
        if fixed.get("overlap_ep"):
            axes |= {"experts": 8, "ep": max(axes["ep"], 2)}
        try:
            if found := bounds_and_result(axes):
                return axes, *found
        except sf.SimfrontError:
            pass


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_simulation_beats_the_bounds_and_memory_is_exact(schedule):
    rng = random.Random(schedule)
    for switches in itertools.product([False, True], repeat=len(OVERLAPS)):
        axes, record, result = legal_draw(rng, {"schedule": schedule, **dict(zip(OVERLAPS, switches, strict=True))})
        assert 0 < record["rough_s"] <= result.iteration_time_s, axes
        assert 0 < record["close_s"] <= result.iteration_time_s, axes
        assert record["peak_memory_bytes"] == result.peak_memory_bytes, axes


@pytest.mark.parametrize("axes", [{"gpus": 1}, {"tp": 8, "sequence_parallel": True}, {"zero": 1}, {"zero": 3}])
def test_the_bound_is_nearly_the_time_itself_where_nothing_contends(axes):
    record, result = bounds_and_result({"cluster": "hpn8", "overlap_dp": False, **axes})
    assert record["close_s"] == pytest.approx(result.iteration_time_s, rel=0.02)  # but for small collectives


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.parametrize("overlap", [False, True])
def test_the_bound_is_close_where_the_nics_decide(zero, overlap):
    record, result = bounds_and_result(
        {"cluster": "hpn32:nic=1G", "profile": "ideal", "zero": zero, "overlap_dp": overlap}
    )
    assert 0.7 < record["close_s"] / result.iteration_time_s <= 1


def test_shared_layers_are_those_that_the_point_would_build():
    axes = {"cluster": ["hpn8", "hpn16"], "pp": [1, 2, 4], "zero": [0, 3], "compute_efficiency": [1, 1.5]}
    items = [item for _, item in Space(sf.Job(**SMALL), axes, search=False).points()]
    shared = work.screen(items)
    assert shared == [work._screen(item, work.WorkerCache()) for item in items]
    assert len({record["rough_s"] for record in shared}) == 12


def test_nothing_is_pruned_under_simais_reading():
    record, result = bounds_and_result({"cluster": "hpn16", "profile": "simai", "tp": 2, "pp": 2})
    assert record["rough_s"] == record["close_s"] == 0 < result.iteration_time_s


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_like_layers_may_share_their_cells(schedule, monkeypatch):
    rng = random.Random(schedule)
    for overlaps in (False, True, True):
        axes, record, _ = legal_draw(rng, {"schedule": schedule, **dict.fromkeys(OVERLAPS, overlaps)})
        with monkeypatch.context() as patch:
            patch.setattr(iteration, "condensed_program", job_program)
            assert record["close_s"] == pytest.approx(bounds_and_result(axes)[0]["close_s"], rel=1e-12), axes
