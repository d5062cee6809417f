"""Runs of format 2, which every later release must open. They were trained on the first 70% of run-1's bars."""

import json
from pathlib import Path

import pytest

import btprep as bp

SAMPLES = Path(__file__).parents[1] / "samples"
BARS = SAMPLES / "run-1" / "bars.csv"


@pytest.mark.slow  # test_first_release.py does the same for later runs of this format
@pytest.mark.parametrize("name", ["run-2", "tasks-2"])
def test_a_run_of_format_2_decides_and_trains_on_as_it_did(name):
    """run-2 has DQN's head, target network and priorities, and tasks-2 the predictors of auxiliary tasks."""
    expected, bars = json.loads((SAMPLES / name / "expected.json").read_text()), bp.read_bars(BARS)
    agent = bp.load(SAMPLES / name)
    assert agent.read_out(bars).values.tolist()[-10:] == pytest.approx(expected["values"], abs=1e-4)
    curve = agent.fit(bp.split(bars, 0.3)[0], 64).learning_curve
    assert curve["loss"].tolist() == pytest.approx(expected["losses_after_two_more_rounds"], rel=1e-3)
