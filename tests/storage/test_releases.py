"""What each release saved must open, decide and train on as it did there. `tests/samples/write_release.py` wrote it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import btprep as bp
from tests.cli.commands import btprep
from tests.samples.write_release import (
    MORE_STEPS,
    RULES,
    STATE_AT,
    SWEEP,
    backtested,
    bars_for,
    days_of,
    read_assets,
    stepped,
)
from tests.sweeps.fakes import InlinePool

SAMPLES = Path(__file__).parents[1] / "samples"
EXPECTED = {x: json.loads((SAMPLES / x / "expected.json").read_text()) for x in ("0.2.0", "0.3.0")}
ASSETS = read_assets(SAMPLES / "0.2.0")  # every release has the same bars
RUNS = [  # the present release's formats are saved and loaded by many other quick tests
    pytest.param(release, name, marks=[pytest.mark.slow] * (release == bp.__version__ and name != "book"))
    for release, expected in EXPECTED.items()
    for name in (*RULES, *MORE_STEPS)
    if name in expected
]
# The old rules trade a weight that has moved in its last bit. From this row on, that bit and so the account differ.
ROUNDING_TRADE = {("0.2.0", "neutral", "backtest"): 92, ("0.2.0", "neutral", "live"): 28}


def assert_as_it_was(found, release, name, part):
    """A learnt policy works in float32, which rounds differently on other processors."""
    tolerance = 1e-9 if name in RULES else 1e-4
    found, expected = np.array(found, float), np.array(EXPECTED[release][name][part], float)
    rows = ROUNDING_TRADE.get((release, name, part))
    np.testing.assert_allclose(found[:rows], expected[:rows], tolerance, tolerance)
    if rows:
        positions = np.s_[:, 1:] if part == "backtest" else np.s_[:, :3]
        np.testing.assert_allclose(found[positions], expected[positions], tolerance, tolerance)


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_run_backtests_as_it_did_and_again_once_saved_in_the_present_format(release, name, tmp_path):
    agent = bp.load(SAMPLES / release / name)
    assert_as_it_was(backtested(agent, bars_for(agent, ASSETS)), release, name, "backtest")
    agent.save(tmp_path)
    assert bp.load(tmp_path).market == agent.market


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_trader_goes_on_from_its_state_as_it_did(release, name):
    agent = bp.load(SAMPLES / release / name)
    days = days_of(bars_for(agent, ASSETS))[STATE_AT:]
    assert_as_it_was(stepped(agent.live(SAMPLES / release / f"{name}.state"), days), release, name, "live")


def test_a_rule_and_its_state_that_were_saved_under_numpy_2_0_go_on_alike(tmp_path):
    """That NumPy stored `savez`'s argument `allow_pickle` as an array. The samples are otherwise those of "futures"."""
    older = SAMPLES / "0.2.0-numpy-2.0"
    agent = bp.load(older / "futures")
    agent.live(older / "futures.state").save(tmp_path / "state")
    assert_as_it_was(
        stepped(agent.live(tmp_path / "state"), days_of(ASSETS["a"])[STATE_AT:]), "0.2.0", "futures", "live"
    )


@pytest.mark.slow
@pytest.mark.parametrize("release", EXPECTED)
@pytest.mark.parametrize("name", MORE_STEPS)
def test_a_learner_trains_on_as_it_did(release, name):
    agent = bp.load(SAMPLES / release / name)
    losses = agent.fit(bars_for(agent, ASSETS), MORE_STEPS[name], progress=False).learning_curve["loss"]
    np.testing.assert_allclose(losses, EXPECTED[release][name]["losses"], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("release", EXPECTED)
def test_a_job_resumes(release, tmp_path):
    run = shutil.copytree(SAMPLES / release / "direct", tmp_path / "run")
    steps = bp.load(run).steps
    assert btprep("train", SAMPLES / release / "a.csv", "--resume", "--out", run, "--steps", 2 * steps).status == 0
    assert bp.load(run).steps > steps


@pytest.mark.parametrize("release", EXPECTED)
def test_a_journal_replays_to_the_return_of_a_backtest(release):
    status, printed, _ = btprep("replay", SAMPLES / release / "futures", SAMPLES / release / "futures.jsonl", "--json")
    found = json.loads(printed)
    assert (status, found["bars"]) == (0, 15)
    assert found["account_return"] == pytest.approx(found["backtest_return"]) != 0
    assert found["divergences"] == []


def test_an_onnx_export_goes_on_from_the_state_of_its_agent():
    trader = bp.load_trader(SAMPLES / "0.3.0" / "futures.onnx", SAMPLES / "0.3.0" / "futures.state")
    assert_as_it_was(stepped(trader, days_of(ASSETS["a"])[STATE_AT:]), "0.3.0", "futures", "live")


@pytest.mark.parametrize("release", EXPECTED)
def test_a_replay_keeps_its_latest_steps(release):
    replay = bp.replay.SequenceReplay(capacity=6, envs=2, sampler=bp.replay.Prioritised())
    with np.load(SAMPLES / release / "replay.npz") as arrays:
        replay.restore(arrays)
    drawn = replay.sample(batch_size=64, length=6).data["reward"]
    assert set(map(tuple, drawn.tolist())) == {tuple(range(2, 8)), tuple(range(10, 16))}


@pytest.mark.parametrize("release", EXPECTED)
def test_a_sweep_keeps_its_finished_trial_and_runs_the_other_in_the_same_market(release, tmp_path, monkeypatch):
    monkeypatch.setattr("btprep.sweeps.running.LocalPool", InlinePool)
    out = shutil.copytree(SAMPLES / release / "sweep", tmp_path / "sweep")
    finished = (out / "trials" / "fold0-seed0-setting0.zip").read_bytes()
    sweep = bp.sweep(ASSETS["a"], SAMPLES / release / "sweep.toml", out=out, **SWEEP)
    trials, trades = sweep.summary()["trials"], sweep.results[0].trades
    np.testing.assert_allclose(trades["value"], trades["size"].abs() * trades["price"])
    assert (out / "trials" / "fold0-seed0-setting0.zip").read_bytes() == finished
    for found, expected in zip(trials, EXPECTED[release]["sweep"], strict=True):
        assert found["test"]["total_return"] == pytest.approx(expected["test"]["total_return"])
