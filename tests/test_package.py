import configparser
import re
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

import btprep as bp
from tests.conftest import run_apart
from tests.helpers import run_python, small_agent

ROOT = Path(__file__).parents[1]


def test_every_public_name_loads_and_no_other_does():
    assert all(getattr(bp, name) for name in dir(bp))
    with pytest.raises(AttributeError):
        bp.Trainer  # noqa: B018


def test_what_needs_no_model_loads_no_tensorflow():
    code = """
import sys, btprep as bp, btprep.cli, btprep.cli.jobs, btprep.market.cerebro
bp.split(bp.read_bars(bp.synthetic.sine(50))), bp.Market(), bp.replay.SequenceReplay(4, 1)
btprep.cli.app(["train", "--help"], standalone_mode=False)
print({"tensorflow", "keras", "backtrader.plot"} & set(sys.modules))
"""
    assert run_python(code).splitlines()[-1] == "set()"


@pytest.mark.slow
def test_memory_stays_flat_through_a_run():
    bars, sizes = bp.synthetic.random_walk(5000), []
    agent = small_agent(workers=bp.Workers(envs=16)).fit(bars, 5000, progress=False)
    agent.fit(bars, 200_000, callbacks=[lambda _: sizes.append(psutil.Process().memory_info().rss)], progress=False)
    assert sizes[-1] - sizes[0] < 20e6


def trains_a_ready_made_model(run, folder):
    (folder / "wavenet.toml").write_text("[policy]\nencoder = 'wavenet'")
    return "buy and hold" in run("btprep", "train", "--algorithm", "ppo", "--steps", "5000", "--config", "wavenet.toml")


@pytest.mark.slow
def test_it_trains_when_installed_from_a_wheel(from_wheel, tmp_path):
    assert trains_a_ready_made_model(from_wheel, tmp_path)


@pytest.mark.slow
def test_it_trains_when_installed_from_git_with_no_extras(tmp_path):
    def run(program, *arguments):
        return run_apart(f"env/bin/{program}", *arguments, cwd=tmp_path)

    run_apart(sys.executable, "-m", "venv", tmp_path / "env")
    run("pip", "install", "--quiet", f"git+{ROOT.as_uri()}")
    assert trains_a_ready_made_model(run, tmp_path)


TRAIN_SAVE_AND_LOAD = """
import btprep as bp
bp.synthetic.autocorrelated(600).to_parquet("bars.parquet")
train, test = bp.split(bp.read_bars("bars.parquet"))
learner = bp.Agent(bp.RecurrentPolicy(units=4), workers=bp.Workers(envs=4)).fit(train, 512, progress=False)
for name, agent in {"learner": learner, "rule": bp.Agent(bp.Rule("sign(diff(close))")).fit(train)}.items():
    agent.save(name)
    assert bp.load(name).backtest(test, train).frame.equals(agent.backtest(test, train).frame)
agent.live().warm_up(train).save("state")
assert bp.load("rule").live("state").step(test.iloc[0]) is not None
agent.report(test, train).save("report.html")
"""


@pytest.mark.slow
def test_it_trains_saves_and_loads_with_the_lowest_versions_that_it_allows(tmp_path):
    run = partial(run_apart, cwd=tmp_path)
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    lowest = [line.partition(",")[0].replace(">=", "==") for line in setup["options"]["install_requires"].split()]
    run("git", "clone", "--quiet", ROOT, "clone")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", "--no-compile", "./clone", *lowest)
    run("env/bin/python", "-c", TRAIN_SAVE_AND_LOAD)
    bp.synthetic.autocorrelated(600).to_csv(tmp_path / "bars.csv")
    assert "buy and hold" in run("env/bin/btprep", "backtest", "learner", "bars.csv")
    assert bp.load(tmp_path / "rule").policy.expression == "sign(diff(close))"


@pytest.mark.slow
def test_an_onnx_export_trades_with_only_the_packages_that_the_manual_lists(tmp_path):
    run = partial(run_apart, cwd=tmp_path)
    (listed,) = re.findall(r"^\$ pip install (onnxruntime .*)", (ROOT / "docs" / "live.md").read_text(), re.MULTILINE)
    run("git", "clone", "--quiet", ROOT, "clone")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", "--no-compile", *listed.split())
    run("env/bin/pip", "install", "--quiet", "--no-deps", "./clone")
    samples = ROOT / "tests" / "samples"
    answers = run("env/bin/btprep", "predict", samples / "onnx-1" / "model.onnx", samples / "trader-3" / "bars.csv")
    assert len(answers.splitlines()) == 40
    assert "tensorflow" not in run("env/bin/pip", "list")


def test_the_list_of_fast_tests_names_only_tests_that_exist():
    for line in (ROOT / "tests" / "fast.txt").read_text().split():
        path, _, name = line.removeprefix("--deselect=").partition("::")
        assert (ROOT / path).exists(), line
        assert not name or f"def {name}(" in (ROOT / path).read_text(), line
