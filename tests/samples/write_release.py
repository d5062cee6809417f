"""Writes the samples of the release that is installed: `python tests/samples/write_release.py tests/samples/VERSION`.

It uses the public API alone. `tests/storage/test_releases.py` holds every later release to what it wrote.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

import btprep as bp
from btprep.cli import app

TREND, GRADED = "sign(close - sma(close, 6))", "clip(zscore(close, 8) / 2, -1, 1)"
BY_SYMBOL = {"a": 5, "b": 10, "c": 2}
RULES = {  # release 0.2.0 has the first five
    "futures": (TREND, {"multiplier": 50, "lot": 1, "interest": 0.1, "unit_fee": 2}),
    "leveraged": (TREND, {"leverage": 2, "interest": 0.1}),
    "targeted": (TREND, {"portfolio": True, "target_volatility": 0.1, "band": 0.02}),
    "neutral": (GRADED, {"portfolio": True, "continuous": True, "neutral": True}),
    "pair": (TREND, {"pair": ["a", "c"], "hedge_ratio": 0.5, "stop_loss": 0.01}),
    "book": (
        TREND,
        {"portfolio": True, "multiplier": BY_SYMBOL, "fx": 1.1, "lot": 1, "margin": 0.1, "cash_rate": 0.03},
    ),
    "monthly": (
        "cs_top(returns(close, 5), 1)",
        {"portfolio": True, "allocation": "weights", "universe": "close > 95", "rebalance": "1M", "max_weight": 0.6},
    ),
}
DIRECT_CONFIG = """steps = 65536
test = 0

[policy]
name = "sparse"
features = ["returns(close) * 100"]

[algorithm]
name = "direct"
members = 2
stay_flat = false
refine = true
patience = 100
"""
SWEEP_CONFIG = f'[policy]\nname = "rule"\nexpression = "{TREND}"\n\n[market]\nleverage = 2\ninterest = 0.1\n'
SWEEP = {"folds": 2, "seeds": 1, "jobs": 1, "keep_agents": True, "progress": False}
MORE_STEPS = {"direct": 8192, "portfolio": 64}
DAYS, STATE_AT = 150, 120  # a trader's state is saved after this many days


def read_assets(folder):
    return {symbol: bp.read_bars(folder / f"{symbol}.csv") for symbol in "abc"}


def bars_for(agent, assets):
    return assets if agent.market.portfolio or agent.market.pair else assets["a"]


def days_of(bars):
    """Return what a trader is given on each day."""
    if not isinstance(bars, dict):
        return list(bars.itertuples())
    return [{symbol: x.loc[day] for symbol, x in bars.items() if day in x.index} for day in bars["a"].index]


def backtested(agent, bars):
    """Return the targets and the equity at each bar."""
    return agent.backtest(bars).frame.filter(regex="^(target|equity)").sort_index(axis=1).to_numpy().tolist()


def stepped(trader, days):
    """Return the targets, the units wanted and the equity on each day."""
    rows = [(trader.step(day), trader.wanted, trader.equity) for day in days]
    return [[x for part in row for x in (part.values() if isinstance(part, dict) else [part])] for row in rows]


def _write_bars():
    """Write three assets' daily bars. One lists late, and one has holidays of its own."""
    days = pd.bdate_range("2020-01-06", periods=DAYS, name="time")
    kept = {"a": slice(None), "b": slice(40, None), "c": np.arange(DAYS) % 11 != 5}
    for seed, (symbol, rows) in enumerate(kept.items()):
        bars = bp.synthetic.autocorrelated(DAYS, correlation=0.6, volatility=0.01 + 0.004 * seed, seed=seed)
        bars.set_axis(days)[rows].round(3).to_csv(f"{symbol}.csv")


def _write_direct():
    Path("direct.toml").write_text(DIRECT_CONFIG)
    with suppress(SystemExit):
        app(["train", "a.csv", "--config", "direct.toml", "--out", "direct"])
    job = json.loads(Path("direct/job.json").read_text())
    Path("direct/job.json").write_text(json.dumps(job | {"files": ["a.csv"]}, indent=2))
    shutil.rmtree("direct/logs")
    Path("direct.toml").unlink()


def _write_portfolio(assets):
    policy = bp.RecurrentPolicy(["returns(close) * 300"], bp.encoders.CausalConv(3, filters=2), units=2)
    market, learner = bp.Market(portfolio=True, episode_bars=20), bp.VTrace(unroll=8, minibatches=1, replay_steps=64)
    agent = bp.Agent(policy, market, learner, bp.Workers(envs=4, threads=1)).fit(assets, 0)
    for weight in agent.policy.trainable_weights:  # large enough that it changes its mind
        weight.assign_add(np.random.default_rng(0).normal(0, 8 if "head" in weight.path else 1, weight.shape))
    agent.fit(assets, 96, progress=False).save("portfolio")
    Path("portfolio/timers.json").unlink()


def _write_trader(name, assets):
    """Save the state of the run's trader, and return what the run and the trader go on to do."""
    agent = bp.load(name)
    bars = bars_for(agent, assets)
    trader, days = agent.live(), days_of(bars)
    stepped(trader, days[:STATE_AT])
    trader.save(f"{name}.state")
    expected = {"backtest": backtested(agent, bars), "live": stepped(trader, days[STATE_AT:])}
    if name in MORE_STEPS:
        expected["losses"] = agent.fit(bars, MORE_STEPS[name], progress=False).learning_curve["loss"].tolist()
    return expected


def _write_journal(bars):
    stepped(bp.load("futures").live(journal="futures.jsonl").warm_up(bars[:10]), days_of(bars[10:25]))


def _write_export():
    bp.load("futures").export("futures.onnx")


def _write_replay():
    replay = bp.replay.SequenceReplay(capacity=6, envs=2, sampler=bp.replay.Prioritised())
    replay.add({"reward": np.arange(16.0).reshape(2, 8)})
    np.savez("replay.npz", **replay.to_arrays())


def _write_sweep(bars):
    """Write a sweep of which one trial has yet to run."""
    Path("sweep.toml").write_text(SWEEP_CONFIG)
    trials = bp.sweep(bars, "sweep.toml", out="sweep", **SWEEP).summary()["trials"]
    for name in ("summary.json", "report.html", "trials/fold1-seed0-setting0.zip"):
        Path("sweep", name).unlink()
    shutil.rmtree("sweep/agents/fold1-seed0-setting0")
    return trials


def write(folder):
    folder.mkdir()
    os.chdir(folder)
    _write_bars()
    assets = read_assets(Path())
    for name, (rule, market) in RULES.items():
        agent = bp.Agent(bp.Rule(rule), bp.Market(**market))
        agent.fit(bars_for(agent, assets), progress=False).save(name)
    _write_direct()
    _write_portfolio(assets)
    expected = {name: _write_trader(name, assets) for name in [*RULES, *MORE_STEPS]}
    _write_journal(assets["a"])
    _write_export()
    _write_replay()
    expected["sweep"] = _write_sweep(assets["a"])
    for lock in Path().rglob(".*lock"):
        lock.unlink()
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
