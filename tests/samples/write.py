"""Writes a release's samples: `python tests/samples/write.py FOLDER`, with that release installed.

It uses the public API alone. `tests/storage/test_first_release.py` holds every later release to what it wrote.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np

import btprep as bp
from btprep.cli import app

ROUND = 32
POLICY = {"features": ["zscore(diff(log(close)), 8)"], "units": [3]}
LEARNERS = {
    "ppo": {"epochs": 2, "minibatches": 2, "auxiliary": {"return_prediction": 0.5}},
    "vtrace": {"minibatches": 2, "replay_steps": 64},
    "dqn": {"batch_size": 4, "replay_ratio": 2, "replay_steps": 64},
}
CONFIG = """steps = 128
test = 0

[policy]
features = ["zscore(diff(log(close)), 8)"]
encoder = { window = 3, filters = 2 }
units = [3]

[market]
episode_bars = 20

[algorithm]
unroll = 8
epochs = 1
minibatches = 2
learning_rate = 0.3

[workers]
envs = 4
"""
SWEEP = {"settings": {"algorithm.entropy": [0.01, 0.5]}, "folds": 1, "seeds": 1, "jobs": 1, "progress": False}
STATE_AT = 100  # the rows that the portfolio's trader had stepped through


def three_assets(bars):
    """One lists late, and one misses bars."""
    late = bars[::-1].set_axis(bars.index)[20:].assign(open=lambda x: x.close, high=lambda x: x.close * 1.01)
    return {"a": bars, "b": late.assign(low=late.close * 0.99), "c": bars[np.arange(len(bars)) % 11 != 5] ** 2}


def rows_of(assets):
    return [{name: x.loc[time] for name, x in assets.items() if time in x.index} for time in assets["a"].index]


def decisions(agent, bars):
    return {
        "targets": agent.backtest(bars).frame.filter(like="target").to_numpy().ravel().tolist(),
        "values": agent.read_out(bars).values.tolist()[-10:],
    }


def _write_run(name, algorithm, market, bars):
    policy = bp.RecurrentPolicy(encoder=bp.encoders.CausalConv(3, filters=2), **POLICY)
    agent = bp.Agent(policy, market, algorithm, bp.Workers(envs=4), seed=1).fit(bars, 0)
    for weight in agent.policy.trainable_weights:  # large enough that it changes its mind
        weight.assign_add(np.random.default_rng(0).normal(0, 4 if "head" in weight.path else 0.7, weight.shape))
    agent.fit(bars, 3 * ROUND, progress=False).save(name)
    Path(name, "timers.json").unlink()
    expected = decisions(agent, bars)
    if market.portfolio:
        trader, rows = agent.live(), rows_of(bars)
        for row in rows[:STATE_AT]:
            trader.step(row)
        trader.save("portfolio.state")
        expected["live"] = [[*trader.step(row).values(), trader.equity] for row in rows[STATE_AT:]]
    return expected | {"losses": agent.fit(bars, 2 * ROUND, progress=False).learning_curve["loss"].tolist()}


def _write_stopped_run():
    """Ctrl-C comes after two rounds of four."""
    fit = bp.Agent.fit

    def interrupt(progress):
        if progress.steps == 2 * ROUND:
            raise KeyboardInterrupt

    def train(*arguments):
        with suppress(SystemExit):
            app(["train", "bars.csv", "--config", "config.toml", *arguments])

    with mock.patch.object(bp.Agent, "fit", lambda *given, **_: fit(*given, callbacks=[interrupt])):
        train("--out", "stopped")
    train("--out", "whole")
    job = json.loads(Path("stopped/job.json").read_text())
    Path("stopped/job.json").write_text(json.dumps(job | {"files": ["bars.csv"]}, indent=2))
    losses = bp.load("whole").learning_curve["loss"].tolist()
    shutil.rmtree("whole")
    return {"losses": losses}


def _write_sweep(bars):
    """One of its two trials has yet to run."""
    trials = bp.sweep(bars, "config.toml", out="sweep", **SWEEP).summary()["trials"]
    for name in ("summary.json", "report.html", "trials/fold0-seed0-setting1.zip"):
        Path("sweep", name).unlink()
    return {"trials": trials}


def write(folder):
    folder.mkdir()
    os.chdir(folder)
    bp.synthetic.autocorrelated(150, correlation=0.5, volatility=0.01, seed=3).round(4).to_csv("bars.csv")
    Path("config.toml").write_text(CONFIG)
    bars, expected = bp.read_bars("bars.csv"), {}
    for kind in (bp.PPO, bp.VTrace, bp.DQN):
        name = kind.__name__.lower()
        expected[name] = _write_run(name, kind(unroll=8, **LEARNERS[name]), bp.Market(episode_bars=20), bars)
    market = bp.Market(portfolio=True, episode_bars=20, stop_loss=0.02, interest=0.1, decide_every=2)
    expected["portfolio"] = _write_run("portfolio", bp.PPO(unroll=8, minibatches=2), market, three_assets(bars))
    expected |= {"stopped": _write_stopped_run(), "sweep": _write_sweep(bars)}
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
