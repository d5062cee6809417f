"""Runs of format 3, a trader's state of format 2 and a sweep of format 2, which every later release must open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import btprep as bp
from tests.samples.write_strategies import MORE_STEPS, STATE_AT, SWEEP, stepped

SAMPLES = Path(__file__).parents[1] / "samples" / "strategies-3"
EXPECTED, BARS = json.loads((SAMPLES / "expected.json").read_text()), bp.read_bars(SAMPLES / "bars.csv")


@pytest.mark.slow
@pytest.mark.parametrize("name", MORE_STEPS)
def test_a_learner_decides_and_trains_on_as_it_did(name):
    agent = bp.load(SAMPLES / name)
    np.testing.assert_allclose(agent.backtest(BARS).frame.equity, EXPECTED[name]["equity"], rtol=1e-6)
    losses = agent.fit(BARS, MORE_STEPS[name], progress=False).learning_curve["loss"]
    np.testing.assert_allclose(losses, EXPECTED[name]["losses"], rtol=1e-3)


def test_an_ensembles_trader_goes_on_with_its_resting_orders():
    trader = bp.load(SAMPLES / "ensemble").live(SAMPLES / "ensemble.state")
    np.testing.assert_allclose(stepped(trader, BARS[STATE_AT:]), EXPECTED["live"], rtol=1e-5, atol=1e-6)


def test_a_sweep_keeps_its_round_trips(tmp_path):
    out = shutil.copytree(SAMPLES / "sweep", tmp_path / "sweep")
    result = bp.sweep(BARS, SAMPLES / "config.toml", out=out, **SWEEP).results[0]
    assert result.round_trips.profit.tolist() == EXPECTED["round_trips"] != []
