import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import btprep as bp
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


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_when_installed_outside_the_checkout(source, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")
        (requirement,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", requirement)
    (tmp_path / "wavenet.toml").write_text("[policy]\nencoder = 'wavenet'")
    assert "buy and hold" in run("env/bin/btprep", "train", "--steps", "5000", "--config", "wavenet.toml")
