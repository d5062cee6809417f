"""What the first release saved must open, decide and train on as it did there. `tests/samples/write.py` wrote it."""

import io
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import btprep as bp
from tests.cli.commands import btprep
from tests.samples.write import ROUND, STATE_AT, SWEEP, decisions, rows_of, three_assets
from tests.sweeps.fakes import InlinePool

RELEASE = Path(__file__).parents[1] / "samples" / "1915deb"
EXPECTED, BARS = json.loads((RELEASE / "expected.json").read_text()), bp.read_bars(RELEASE / "bars.csv")
ASSETS = three_assets(BARS)


@pytest.mark.parametrize("name", ["ppo", "vtrace", "dqn", "portfolio"])
def test_a_run_decides_and_trains_on_as_it_did(name):
    agent, expected, bars = bp.load(RELEASE / name), EXPECTED[name], ASSETS if name == "portfolio" else BARS
    found = decisions(agent, bars)
    assert found["targets"] == expected["targets"]
    assert len(set(found["targets"])) > 1
    assert found["values"] == pytest.approx(expected["values"], abs=1e-4)
    losses = agent.fit(bars, 2 * ROUND, progress=False).learning_curve["loss"]
    assert losses.tolist() == pytest.approx(expected["losses"], rel=1e-3)


@pytest.mark.parametrize("name", ["ppo", "vtrace", "dqn", "portfolio"])
def test_a_run_is_saved_again_under_the_same_names(name, tmp_path):
    bp.load(RELEASE / name).save(tmp_path)
    assert _stored_in(tmp_path) == _stored_in(RELEASE / name)


def test_a_portfolios_trader_keeps_its_account_and_goes_on_as_it_did_once_saved_again(tmp_path):
    agent = bp.load(RELEASE / "portfolio")
    agent.live(RELEASE / "portfolio.state").save(tmp_path / "state")
    with np.load(tmp_path / "state") as again, np.load(RELEASE / "portfolio.state") as released:
        header, before = (json.loads(state["header"].item()) | {"format": 0, "names": 0} for state in (again, released))
        assert {key: header[key] for key in before} == before
        for name in set(released) - {"header", "day", "mind"}:  # which format 3 holds in other forms
            np.testing.assert_array_equal(again[name], released[name], name)
    trader = agent.live(tmp_path / "state")
    found = [[*trader.step(row).values(), trader.equity] for row in rows_of(ASSETS)[STATE_AT:]]
    np.testing.assert_allclose(found, EXPECTED["portfolio"]["live"], rtol=1e-9)


def test_a_run_that_was_stopped_resumes_to_the_end_of_an_unbroken_one(tmp_path):
    run = shutil.copytree(RELEASE / "stopped", tmp_path / "run")
    assert bp.load(run).steps == 2 * ROUND
    assert btprep("train", RELEASE / "bars.csv", "--resume", "--out", run).status == 0
    assert bp.load(run).learning_curve["loss"].tolist() == pytest.approx(EXPECTED["stopped"]["losses"], rel=1e-3)


def test_a_sweep_keeps_its_finished_trial_and_runs_the_other(tmp_path, monkeypatch):
    monkeypatch.setattr("btprep.sweeps.running.LocalPool", InlinePool)  # the stopped run has compiled its graphs here
    out = shutil.copytree(RELEASE / "sweep", tmp_path / "sweep")
    trials = bp.sweep(BARS, RELEASE / "config.toml", out=out, **SWEEP).summary()["trials"]
    kept, rerun = EXPECTED["sweep"]["trials"]
    assert trials[0] == kept
    assert (trials[1]["steps"], trials[1]["test"]) == (rerun["steps"], pytest.approx(rerun["test"]))


def _stored_in(run):
    """The names and values of the training's arrays, the manifest's keys, and the path of each weight."""
    with np.load(run / "agent.keras") as archive:
        members = {name: io.BytesIO(archive[name]) for name in ("training.npz", "btprep.json", "model.weights.h5")}
    paths = []
    with np.load(members["training.npz"]) as arrays, h5py.File(members["model.weights.h5"]) as weights:
        weights.visit(paths.append)
        return {name: x.tolist() for name, x in arrays.items()}, set(json.load(members["btprep.json"])), paths
