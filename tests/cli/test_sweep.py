"""`btprep sweep`, on fake agents."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import btprep as bp
from btprep import sweeps
from btprep.cli import app
from btprep.cli.sweep import _read_settings
from btprep.sweeps import plans, running
from tests.sweeps.fakes import BARS, Follower, InlinePool

MARKUP = "<script>alert(1)</script>"


@pytest.fixture(autouse=True)
def _on_fakes(monkeypatch, tmp_path):
    def make_agent(config, code):
        if config.policy.get("name") == MARKUP:
            raise RuntimeError(MARKUP)
        return Follower(config.seed, config.policy.get("sign", 1))

    monkeypatch.setattr(plans, "make_agent", make_agent)
    monkeypatch.setattr(running, "LocalPool", InlinePool)
    monkeypatch.chdir(tmp_path)
    BARS.to_csv("bars.csv")


def run(flags):
    return CliRunner().invoke(app, ["sweep", *flags.split()], catch_exceptions=False)


def test_json_has_each_trial_and_is_the_same_when_run_again():
    Path("my.toml").write_text("seed = 4\nsteps = 9\nvalidation = 0.1")
    flags = "bars.csv --config my.toml --folds 2 --seeds 2 --steps 5 --set policy.sign=-1,1 --out a --json"
    first = run(flags)
    found = [(x["fold"], x["seed"], x["settings"], x["steps"]) for x in json.loads(first.stdout)["trials"]]
    assert found == [(fold, seed, {"policy.sign": sign}, 5) for fold in (0, 1) for seed in (4, 5) for sign in (-1, 1)]
    assert "8/8 trials" in first.stderr
    again = run(flags)
    assert (again.stdout, "trials" in again.stderr) == (first.stdout, False)


def test_the_table_and_the_report_show_folds_seeds_failures_and_the_verdict():
    with pytest.warns(bp.BtprepWarning, match="failed"):
        done = run(f"bars.csv --train 3h --test 2h --gap 5 --slide --seeds 2 --set policy.name='a','{MARKUP}' --out a")
    assert done.stdout.startswith("8 trials: 2 folds, 2 seeds and 2 settings")
    page = Path("a/report.html").read_text()
    for text in ["2020-01-01T03:00:00", "Across 2 seeds", "allowing for 2 settings tried", "An edge on these bars"]:
        assert text in done.stdout
        assert text in page
    assert "RuntimeError: &lt;script&gt;" in page
    assert "<script" not in page


def test_it_is_an_error_if_nothing_finishes(monkeypatch):
    monkeypatch.setattr(Follower, "trade", None)
    with pytest.warns(bp.BtprepWarning), pytest.raises(bp.TrainingError, match="Every chosen trial failed"):
        run("bars.csv --folds 1 --out a")
    assert "TypeError" in Path("a/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "ray"),
    [
        ("bars.csv", False),
        ("bars.csv --ray", "local"),
        ("--ray bars.csv", "local"),
        ("bars.csv --ray --json", "local"),
        ("--ray head:6379 bars.csv", "head:6379"),
        ("bars.csv --ray auto", "auto"),
        ("bars.csv --ray=ray://head:10001", "ray://head:10001"),
    ],
)
def test_ray_takes_an_address_or_none(monkeypatch, flags, ray):
    def stop(*_, ray, **__):
        raise LookupError(ray)

    monkeypatch.setattr(sweeps, "sweep", stop)
    with pytest.raises(LookupError) as caught:
        run(flags)
    assert caught.value.args == (ray,)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3, 3e-4", [1e-3, 3e-4]),
        ("1_000,2e3", [1000, 2000.0]),
        ("lstm,layer_norm_lstm", ["lstm", "layer_norm_lstm"]),
        ("true,false", [True, False]),
        ("[32],[64,64]", [[32], [64, 64]]),
        ('"sma(close, 8)"', ["sma(close, 8)"]),
        ("{start=1,end=0}", [{"start": 1, "end": 0}]),
        ("{low=1,high=9,log=true}", {"low": 1, "high": 9, "log": True}),
    ],
)
def test_values_are_read_as_in_a_config(text, values):
    assert _read_settings([f"a.b={text}"]) == {"a.b": values}


@pytest.mark.parametrize("flags", [["a"], ["a="], ["a=1", "a=2"], ["a=1;2"]])
def test_a_bad_set_flag(flags):
    with pytest.raises(bp.ConfigError, match="--set a"):
        _read_settings(flags)


def test_the_algorithm_is_a_flag_as_it_is_for_train(monkeypatch):
    asked = []
    monkeypatch.setattr(plans, "make_agent", lambda config, code: asked.append(config.algorithm) or Follower(0, 1))
    run("bars.csv --algorithm direct --folds 1 --seeds 1 --out a")
    assert asked[-1] == {"name": "direct"}
