"""Ray, on fake agents."""

from unittest.mock import MagicMock

import pytest

from btprep.sweeps.pools import RayPool
from tests.sweeps.processes import assert_ctrl_c_is_clean
from tests.sweeps.scripts import LOCAL, assert_a_lost_node_changes_nothing, run

PARTS = """
from tests.sweeps.fakes import Follower

def make_agent(seed, rate):
    return Follower(seed, lag=round(1000 * rate))
"""


@pytest.mark.slow
def test_a_cluster_that_loses_a_node_in_mid_trial_gives_the_same_sweep(tmp_path):
    summary, _ = run(LOCAL, tmp_path / "local", PARTS)
    assert_a_lost_node_changes_nothing(tmp_path / "ray", PARTS, summary)


@pytest.mark.slow
def test_ctrl_c_stops_a_ray_that_the_sweep_started_and_it_resumes_without(tmp_path):
    assert_ctrl_c_is_clean(tmp_path, "ray", isolated=True)


@pytest.mark.parametrize(("offered", "asked"), [(8e9, 15 * 10**8), (6e8, 6 * 10**8)])
def test_a_task_asks_for_memory_that_some_node_has_and_its_worker_is_not_kept_for_ever(offered, asked):
    ray = MagicMock()
    ray.nodes.return_value = [
        {"Alive": True, "Resources": {"CPU": 2, "memory": offered}},
        {"Alive": True, "Resources": {"memory": 9e9}},  # a head that runs no task
        {"Alive": False, "Resources": {"CPU": 2, "memory": 9e9}},
    ]
    RayPool(ray, None)
    assert (ray.remote.call_args.kwargs["memory"], ray.remote.call_args.kwargs["max_calls"]) == (asked, 16)
