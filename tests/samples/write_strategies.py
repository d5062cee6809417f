"""Writes samples of each strategy, in a market that rests orders: `python -m tests.samples.write_strategies DIR`.

It uses the public API alone. `tests/storage/test_strategies.py` holds every later release to what it wrote.
"""

import json
import os
import sys
from pathlib import Path

import keras

import btprep as bp
from btprep.layers import Features, ForecastData, ForwardReturn

MARKET = bp.Market(
    intrabar=True, trailing_stop="atr(5) / close", limit_offset=0.001, target_volatility=5, episode_bars=20
)
RULE = "sign(close - sma(close, 4))"
SWEEP = {"folds": 1, "seeds": 1, "jobs": 1, "progress": False}
CONFIG = f'[policy]\nname = "rule"\nexpression = "{RULE}"\n'
STATE_AT, MORE_STEPS = 120, {"ppo": 32, "direct": 4096}


def make_agents():
    encoder = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(2)])
    policy = bp.RecurrentPolicy(["zscore(close, 8)"], encoder, window=3, units=2)
    ppo = bp.Agent(policy, MARKET, bp.PPO(unroll=8, epochs=1, minibatches=1), bp.Workers(envs=4, threads=1))
    direct = bp.Agent(bp.SparsePolicy(["zscore(close, 8)"]), MARKET, bp.Direct(members=2, stay_flat=False))
    features = Features(["standardise(diff(log(close)))"], ["close"])
    data = ForecastData(features, window=2, target=ForwardReturn(volatility_period=10))
    inputs = data.input()
    output = keras.layers.Dense(1)(keras.layers.Flatten()(features(inputs)))
    forecaster = bp.Forecaster(keras.Model(inputs, output), data, "clip(forecast, -1, 1)", epochs=1)
    return {"ppo": ppo, "direct": direct, "ensemble": bp.Agent(bp.Ensemble([bp.Rule(RULE), forecaster]), MARKET)}


def stepped(trader, bars):
    return [[trader.step(bar), trader.equity] for bar in bars.itertuples()]


def write(folder):
    folder.mkdir()
    os.chdir(folder)
    bp.synthetic.autocorrelated(150, correlation=0.5, volatility=0.01, seed=3).round(4).to_csv("bars.csv")
    Path("config.toml").write_text(CONFIG)
    bars, agents, expected = bp.read_bars("bars.csv"), make_agents(), {}
    for name, agent in agents.items():
        agent.fit(bars, MORE_STEPS.get(name), progress=False).save(name)
        Path(name, "timers.json").unlink(missing_ok=True)
        expected[name] = {"equity": agent.backtest(bars).frame.equity.tolist()}
        if name in MORE_STEPS:
            expected[name]["losses"] = agent.fit(bars, MORE_STEPS[name], progress=False).learning_curve["loss"].tolist()
    trader = agents["ensemble"].live()
    stepped(trader, bars[:STATE_AT])
    trader.save("ensemble.state")
    expected["live"] = stepped(trader, bars[STATE_AT:])
    expected["round_trips"] = bp.sweep(bars, "config.toml", out="sweep", **SWEEP).results[0].round_trips.profit.tolist()
    for name in ("summary.json", "report.html", ".lock"):
        Path("sweep", name).unlink()
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
