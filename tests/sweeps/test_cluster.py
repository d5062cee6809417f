"""Ray, on fake agents."""

import pytest

from tests.sweeps.processes import assert_ctrl_c_is_clean
from tests.sweeps.scripts import LOCAL, assert_a_lost_node_changes_nothing, run

PARTS = """
from tests.sweeps.fakes import Follower

def make_agent(seed, rate):
    return Follower(seed, lag=round(1000 * rate))
"""


def test_a_cluster_that_loses_a_node_in_mid_trial_gives_the_same_sweep(tmp_path):
    summary, _ = run(LOCAL, tmp_path / "local", PARTS)
    assert_a_lost_node_changes_nothing(tmp_path / "ray", PARTS, summary)


@pytest.mark.slow
def test_ctrl_c_stops_a_ray_that_the_sweep_started_and_it_resumes_without(tmp_path):
    assert_ctrl_c_is_clean(tmp_path, "ray", isolated=True)
