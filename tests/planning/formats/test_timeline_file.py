import itertools
import json

import pytest

from bucketline._planning import COMPUTE_TRACK, Event, load_profile, make_plan, save_timeline
from bucketline._planning.model.hosts import Hosts
from bucketline._planning.simulator.simulation import Simulation
from planning.cases import SAMPLES, random_case


def saved(events, tmp_path):
    save_timeline(events, tmp_path / "timeline.json", source="simulated")
    return json.loads((tmp_path / "timeline.json").read_text())


def test_version_1_is_what_is_written(tmp_path):
    profile = load_profile(SAMPLES / "profile-v1.json")
    simulation = Simulation(profile.workload, profile.network, profile.plan, Hosts(), by_layer=True)
    first_step = (event for event in simulation.events() if event.step == 0)
    assert saved(first_step, tmp_path) == json.loads((SAMPLES / "timeline-v1.json").read_text())


def test_any_clock_becomes_microseconds_from_zero(tmp_path):
    event = Event("forward", COMPUTE_TRACK, 5000.0, 5000.25, step=7, rank=3)
    written = saved([event], tmp_path)["traceEvents"][-1]
    assert (written["ts"], written["dur"], written["pid"]) == (0, 250_000, 3)
    assert saved([], tmp_path)["traceEvents"] == []


@pytest.mark.parametrize("staleness", [0, 1])
def test_events_on_a_track_never_overlap(tmp_path, staleness):
    model, network = random_case(2, 20, takes_from_compute=True)
    plan = make_plan(model, network, "asc-wfbp", lanes=2, staleness=staleness)
    hosts = Hosts(2, (1.3,), read=0.02, copy=0.01)
    records = saved(Simulation(model, network, plan, hosts, by_layer=True).events(), tmp_path)
    names = {each["args"]["name"] for each in records["traceEvents"] if each["ph"] == "M"}
    assert names == {"rank 0", "compute", "read", "copy", "lane 0", "lane 1"}
    slices = [each for each in records["traceEvents"] if each["ph"] == "X"]
    for earlier, later in itertools.pairwise(sorted(slices, key=lambda each: each["tid"])):
        if earlier["tid"] == later["tid"]:
            assert earlier["ts"] + earlier["dur"] <= later["ts"] + 1e-6
