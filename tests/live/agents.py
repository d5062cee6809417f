"""Agents that several test files share, each built and compiled once, and ways to step them."""

import functools
import json
import warnings

import keras
import numpy as np
import pandas as pd

import btprep as bp
from btprep.data.calendar import epoch_seconds
from btprep.data.instruments import all_times
from tests.helpers import lively, run_python, small_agent, small_policy
from tests.market.markets import REAL, THREE, with_cost_columns

RNG = np.random.default_rng(0)
DAILY = with_cost_columns(REAL[:300], RNG)
SPANS = {"spx": (0, 299), "ndx": (60, 250), "oil": (100, 299)}
_LISTED = {name: THREE[name].loc[DAILY.index[a] : DAILY.index[b]] for name, (a, b) in SPANS.items()}
STOCKS = {name: with_cost_columns(x[RNG.random(len(x)) > 0.06], RNG) for name, x in _LISTED.items()}
EVERY_RULE = {
    **{"fee": {"name": "bp", "scale": 1e-5}, "slippage": 1e-3, "spread": "width", "interest": 0.1, "funding": "rate"},
    **{"leverage": 1.5, "lot": 2, "decide_every": 2, "hours": "Mon-Sat 00:00-24:00", "episode_bars": 20},
    **{"stop_loss": 0.02, "take_profit": 0.02, "max_drawdown": 0.6, "max_profit": 5},
}
BORROWING = ["zscore(diff(log(close)), 8)", "zscore(close / spx.close, 8)"]
HOLDINGS = {
    "portfolio": {"portfolio": True},
    "weights": {"portfolio": True, "continuous": True},
    "each": {},
    "pair": {"pair": ["ndx", "spx"], "hedge_ratio": "sma(close / spx.close, 50)"},
}

WITHOUT_BTPREP = """
import json, sys
sys.modules["btprep"] = None
import numpy as np, tensorflow as tf
tf.config.threading.set_inter_op_parallelism_threads(1)  # its operations are tiny

model, data, history = tf.saved_model.load("model"), dict(np.load("bars.npz")), int(sys.argv[1])
symbols, columns = ([name.decode() for name in names.numpy()] for names in (model.symbols, model.columns))
times, bars = data["time"], np.array([[data[f"{s}.{c}"] for c in columns] for s in symbols]).transpose(2, 0, 1)
state = model.warm_up(times[:history], bars[:history], model.initial_state()["state"])["state"]
found = {"symbols": symbols, "target": [], "equity": [], "refusals": []}
begun = model.signatures["begin"](time=tf.constant(times[:history]), bars=tf.constant(bars[:history]))["state"]
np.testing.assert_array_equal(begun, state)
for time, table in zip(times[history:], bars[history:]):
    signature = model.signatures[["step", "serving_default"][len(found["target"]) % 2]]
    before, out = state, signature(time=tf.constant(time), bars=tf.constant(table), state=state)
    state = out["state"]
    for name in ("target", "equity"):
        found[name].append(out[name].numpy().tolist())
real = np.ones(out["held"].shape), np.full(out["equity"].shape, 5e6), np.full(out["held"].shape, np.nan)
found["real"] = {name: x.numpy().tolist() for name, x in model.step_real(time, table, before, *real).items()}
for call in (
    lambda: model.step(time, table, state),
    lambda: model.step(time, -table, before),
    lambda: model.step(time, table * np.nan, before),
    lambda: model.step(time, table / np.where(np.array(columns) == "open", 3, 1), before),
    lambda: model.step_real(time, table, before, real[0], 0 * real[1], real[2]),
    lambda: model.warm_up(times[[0, 1, 1]], bars[:3], model.initial_state()["state"]),
):
    try:
        call()
    except tf.errors.InvalidArgumentError as error:
        found["refusals"].append(error.message)
print(json.dumps(found))
"""


class Pooled(keras.layers.Layer):
    def call(self, windows):
        return keras.ops.concatenate([windows[:, -1], keras.ops.mean(windows, axis=1)], axis=-1)


def own_parts():
    return {"preprocessor": keras.layers.Conv1D(3, 4, padding="causal"), "encoder": Pooled(), "window": 5}


def restless(agent, bars):
    """Built, with weights that make it change its mind often."""
    policy = lively(agent, bars).policy
    kernel = policy.trunks[0].core.cells[0].weights[0]
    encoded = sum(stream.width for stream in policy.streams.values())
    kernel.assign(kernel * np.where(np.arange(kernel.shape[0]) < encoded, 2, 0.5)[:, None])
    policy.head.kernel.assign(policy.head.kernel * (0.2 if agent.market.continuous else 3))
    return agent


@functools.cache
def single():
    """Of one instrument, with a GRU, a trainable layer, a preprocessor and an encoder of its own."""
    features = ["zscore(diff(log(close)), 8)", "100 * ema(diff(log(close)), 2, learn=True, max_period=3)"]
    policy = small_policy(features=[*features, "zscore(log(volume), 4)"], cell="gru", **own_parts())
    return restless(small_agent(policy, market=bp.Market(stop_loss=0.02)), DAILY)


@functools.cache
def several(holding):
    agent = small_agent(small_policy(features=BORROWING), market=bp.Market(**EVERY_RULE, **HOLDINGS[holding]))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is 0 on all")  # spx against itself
        return restless(agent, STOCKS)


def rows_of(bars):
    """What `step` takes at each time."""
    if isinstance(bars, pd.DataFrame):
        return list(bars.itertuples())
    rows = {symbol: {row.Index: row for row in frame.itertuples()} for symbol, frame in bars.items()}
    return [{symbol: own[time] for symbol, own in rows.items() if time in own} for time in all_times(bars.values())]


def stepped(trader, rows):
    """A table like a backtest's, of the rows after the warm-up."""
    table = {}
    for row in rows:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* bars? missing")  # the stocks have holes on purpose
            target = trader.step(row)
        if any(x is not None for x in _spread("target", target).values()):
            table[trader.time] = _spread("target", target) | _spread("equity", trader.equity)
    return pd.DataFrame(list(table.values()), list(table), dtype=float)


def backtested(agent, bars, history=None):
    found = agent.backtest(bars, history)
    results = {f"_{symbol}": x for symbol, x in found.items()} if isinstance(found, dict) else {"": found}
    tables = [x.frame.filter(regex="^(target|equity)").add_suffix(suffix) for suffix, x in results.items()]
    return pd.concat(tables, axis=1, sort=True)


def across_a_restart(agent, bars, path):
    rows, trader = rows_of(bars), agent.live()
    before = stepped(trader, rows[: len(rows) * 2 // 3])
    trader.save(path)
    return pd.concat([before, stepped(agent.live(path), rows[len(rows) * 2 // 3 :])])


def exported(agent, bars, folder, history=0):
    """The table from a SavedModel, in a process that cannot import btprep. It warms up on `history` rows."""
    agent.export(folder / "model")
    frames = bars if isinstance(bars, dict) else {"": bars}
    times = all_times(frames.values())
    columns = {f"{symbol}.{name}": x for symbol, own in frames.items() for name, x in own.reindex(times).items()}
    np.savez(folder / "bars.npz", time=epoch_seconds(times), **columns)
    found = json.loads(run_python(WITHOUT_BTPREP, history, cwd=folder))
    several = agent.market.portfolio or len(found["equity"][0]) > 1
    names = [f"_{symbol}" for symbol in found["symbols"]] if several else [""]
    targets = pd.DataFrame(found["target"], times[history:], [f"target{name}" for name in names])
    equity = ["equity"] if len(found["equity"][0]) == 1 else [f"equity{name}" for name in names]
    return targets.join(pd.DataFrame(found["equity"], targets.index, equity))[targets.notna().any(axis=1)], found


def assert_same(live, expected, tolerance=1e-9):
    assert live.index[0] == expected.index[0]
    for name, column in expected.items():
        np.testing.assert_allclose(
            live[name][column.dropna().index], column.dropna(), tolerance, tolerance, err_msg=name
        )
    assert expected.filter(like="target").diff().abs().gt(0).sum().sum() > 10, "too few trades to show anything"


def _spread(name, value):
    return {f"{name}_{symbol}": x for symbol, x in value.items()} if isinstance(value, dict) else {name: value}
