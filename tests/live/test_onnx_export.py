"""Writing an ONNX file: what converts, what is refused, and the manual's loops. Each export takes some seconds."""

import json
import shutil
import subprocess

import keras
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from btprep.config import Config, make_agent
from btprep.data.calendar import epoch_seconds
from btprep.layers import CausalLayer
from btprep.layers.base import FUNCTIONS
from btprep.live.export import PortableStep
from btprep.live.onnx.checking import _series_of
from btprep.live.step import TRAINING_ONLY
from tests.cli.commands import btprep
from tests.helpers import run_python, small_agent, small_policy
from tests.live.agents import (
    DAILY,
    EVERY_RULE,
    HOLDINGS,
    STOCKS,
    assert_same,
    backtested,
    restless,
    rows_of,
    several,
    stepped,
)
from tests.market.markets import with_events
from tests.market.test_everywhere import MARKET as RESTING_ORDERS
from tests.networks.test_networks import POLICIES
from tests.test_docs import blocks

pytestmark = pytest.mark.filterwarnings("ignore::btprep.BtprepWarning")

TREND = "sign(close - sma(close, 4))"


def through_onnx(agent, bars, folder):
    """Export an agent, and return the table of a trader on that file, which is restarted part of the way."""
    agent.export(path := folder / "model.onnx")
    rows, trader = rows_of(bars), bp.load_trader(path)
    before = stepped(trader, rows[: len(rows) * 2 // 3])
    trader.save(folder / "state")
    return pd.concat([before, stepped(bp.load_trader(path, folder / "state"), rows[len(rows) * 2 // 3 :])])


class Gamma(CausalLayer):
    def step(self, x, state):
        return tf.math.lgamma(x), state


class Bessel(keras.layers.Layer):
    def call(self, windows):
        return tf.math.bessel_i0e(windows[:, -1])


class Arctangent(CausalLayer):
    """tf2onnx converts it, but ONNX Runtime has no kernel for float64."""

    def step(self, x, state):
        return tf.atan(x), state


class OldSelect(CausalLayer):
    """tf2onnx converts the `where` of TensorFlow 1 into arithmetic, through which a NaN leaks."""

    def step(self, x, state):
        return tf.compat.v1.where(x > 0, tf.sqrt(x), x), state


@pytest.mark.parametrize(
    ("layer", "operation"), [(Gamma, "Lgamma"), pytest.param(Arctangent, "Atan", marks=pytest.mark.slow)]
)
def test_a_layer_that_cannot_be_converted_is_named_with_its_operation(layer, operation, tmp_path, monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "own", layer)
    with pytest.raises(bp.ConfigError, match=rf"layer {layer.__name__} .* {operation} on float64 .*test_onnx_export"):
        bp.Agent(bp.Rule("sign(diff(own(close)))")).export(tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_so_is_an_encoder(tmp_path):
    agent = small_agent(small_policy(encoder=Bessel(), window=3)).fit(DAILY, 0)
    with pytest.raises(bp.ConfigError, match=r"layer Bessel .* BesselI0e on float32"):
        agent.export(tmp_path / "model.onnx")


@pytest.mark.slow
def test_a_conversion_that_decides_otherwise_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "own", OldSelect)
    with pytest.raises(bp.RunError, match=r"differ: the feature .*own.* your own OldSelect"):
        bp.Agent(bp.Rule("squash(own(diff(close)))")).export(tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_an_agent_that_refuses_made_up_bars_is_checked_on_real_ones(tmp_path):
    bars = DAILY.assign(debt=-DAILY.close)
    bp.Agent(bp.Rule("sign(diff(log(-debt)))")).fit(bars).save(tmp_path / "run")
    bars.to_csv(tmp_path / "bars.csv")
    command = "export", tmp_path / "run", "--out", tmp_path / "model.onnx"
    assert "too few decisions on made-up bars. The feature" in btprep(*command).said
    assert btprep(*command, "--check-on", tmp_path / "bars.csv").status == 0
    assert bp.load_trader(tmp_path / "model.onnx").warm_up(bars[:5]).step(bars.iloc[5]) in (-1, 1)


def test_a_file_for_any_one_instrument_is_checked_on_the_longest_of_the_training_bars():
    bars = {"short": DAILY[:20] * 2, "long": DAILY[:40]}
    layout = PortableStep(*bp.Agent(bp.Rule(TREND)).fit(bars)._state.tradable(), None).layout
    _, tables = _series_of(layout, bars, 30)
    np.testing.assert_array_equal(tables[:, 0, layout.fields.index("close")], DAILY.close[10:40])


@pytest.mark.slow
def test_predict_reads_bars_with_the_options_of_the_run_that_was_exported(tmp_path):
    bp.synthetic.autocorrelated(900).to_csv(bars := tmp_path / "bars.csv")
    (tmp_path / "rule.toml").write_text(
        "[policy]\nname = 'rule'\nexpression = \"time_of_day('Asia/Tokyo').sin * sign(diff(close))\""
    )
    run, model, reading = tmp_path / "run", tmp_path / "model.onnx", ("--timezone", "Asia/Tokyo", "--resample", "5min")
    assert btprep("train", bars, "--config", tmp_path / "rule.toml", "--out", run, *reading).status == 0
    assert btprep("export", run, "--out", model).status == 0
    found, expected = ([*map(json.loads, btprep("predict", x, bars).printed.splitlines())] for x in (model, run))
    pd.testing.assert_frame_equal(pd.DataFrame(found), pd.DataFrame(expected))
    assert len(found) == 180
    with pytest.raises(bp.DataError, match="has a time zone, but the bars' times have none"):
        bp.load_trader(model).step(DAILY.iloc[0])


class StampDuty(bp.Cost):
    terms = {"duty": "rate"}  # noqa: RUF012

    def on_fill(self, xp, fill, bar):
        return abs(bar.duty) * bar.value(xp.maximum(fill.size, 0.0), fill.price)


class HalveShorts(bp.Sizer):
    def __call__(self, xp, weights, account, bar):
        return xp.where(weights < 0, weights / 2, weights)


BOOK = {"portfolio": True, "continuous": True}
FUTURES = {"multiplier": {"spx": 5, "ndx": 2, "oil": 10}, "fx": "exchange", "lot": 1, "cash": 1e7, "unit_fee": 1}
FUTURES |= {"futures": {"spx": 1, "ndx": 0, "oil": 1}}
MARKETS = {
    "resting orders": dict(RESTING_ORDERS) | {"multiplier": None, "symbols": ["spx", "ndx"]},
    "futures": BOOK | FUTURES | {"target_volatility": 0.1, "band": 0.1, "cash_rate": 0.02, "margin": 0.05},
    "members": BOOK | {"universe": "cs_top(volume + close, 2)", "rebalance": "1W", "allocation": "weights"},
    "neutral": BOOK | {"neutral": True, "max_weight": 0.4, "max_leverage": 0.7, "rebalance": 3, "delist_after": 5},
    "softmax": BOOK | {"allocation": "softmax", "margin_rate": 0.03, "leverage": 2, "fixed_universe": True},
    "own parts": BOOK | {"costs": [bp.Impact(), StampDuty()], "sizing": [HalveShorts()]},
    "each asset": BOOK
    | {"positions": [-0.5, 1], "ruin": 0.5, "band": 0.02}
    | {"target_volatility": 0.2, "volatility_of": "asset", "max_scale": 2, "band_of": "equity"},
}


def test_every_rule_of_the_market_is_in_some_case():
    cases = [bp.Market(**x) for x in MARKETS.values()] + [bp.Market(**EVERY_RULE, **x) for x in HOLDINGS.values()]
    covered = {name for market in cases for name in market.model_dump(exclude_defaults=True)}
    assert set(bp.Market.model_fields) - covered <= TRAINING_ONLY


@pytest.mark.slow
@pytest.mark.parametrize("name", MARKETS)
def test_a_rule_decides_as_its_backtest_does_in_every_market(name, tmp_path):
    rng, market = np.random.default_rng(0), bp.Market(**MARKETS[name])
    bars = {symbol: with_events(x, rng).assign(volume=x.volume + 1) for symbol, x in STOCKS.items()}
    agent = bp.Agent(bp.Rule("squash(zscore(close, 6))"), market).fit(bars)
    assert_same(through_onnx(agent, bars, tmp_path), backtested(agent, bars))


@pytest.mark.slow
@pytest.mark.parametrize("holding", HOLDINGS)
def test_a_policy_does_so_however_it_holds_its_assets(holding, tmp_path):
    agent = several(holding)
    tolerance = 1e-3 if agent.market.continuous else 1e-9  # rounding can come to one lot more
    assert_same(through_onnx(agent, STOCKS, tmp_path), backtested(agent, STOCKS), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", POLICIES)
def test_so_does_every_ready_made_model(name, tmp_path):
    table = POLICIES[name] | {"units": [4], "features": ["zscore(diff(log(close)), 8)"]}
    agent = restless(make_agent(Config(policy=table, algorithm={"name": "ppo"}, market={"continuous": True})), DAILY)
    assert_same(through_onnx(agent, DAILY, tmp_path), backtested(agent, DAILY), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: keras.layers.LSTM(3), lambda: keras.layers.GRU(3)], ids=["lstm", "gru"])
def test_so_does_an_encoder_with_a_loop(make, tmp_path):
    agent = restless(small_agent(small_policy(encoder=make(), window=5)), DAILY)
    assert_same(through_onnx(agent, DAILY, tmp_path), backtested(agent, DAILY))


@pytest.mark.slow
def test_the_manuals_loops_give_a_traders_orders_in_onnx_runtime_and_in_node(tmp_path):
    agent, bars = bp.Agent(bp.Rule(TREND)), bp.synthetic.autocorrelated(60)
    agent.export(tmp_path / "model.onnx")
    trader = agent.live()
    expected = [(trader.step(bar), trader.order)[1] for bar in bars.itertuples()]
    np.savetxt(tmp_path / "bars.txt", np.c_[epoch_seconds(bars.index), bars], "%.17g", " ")

    (loop,) = (x for x in blocks("docs/live.md", "python") if "onnxruntime" in x)
    printed = run_python(f"import sys; sys.modules['btprep'] = sys.modules['tensorflow'] = None\n{loop}", cwd=tmp_path)
    np.testing.assert_allclose([float(line.split()[-1]) for line in printed.splitlines()], expected)

    if not shutil.which("npm"):
        pytest.skip("Node.js is not installed.")
    (loop,), size = blocks("docs/live.md", "js"), len(trader._stepper.packed)
    # MetaTrader 5 goes by the kernels of 1.14, which cannot tell an input's shape.
    for version, text in {
        "latest": loop,
        "1.14.0": loop.replace("session.inputMetadata[2].shape[0]", str(size)),
    }.items():
        (tmp_path / "trade.mjs").write_text(text)
        install = ["npm", "install", "--ignore-scripts", "--prefix", ".", f"onnxruntime-node@{version}"]
        subprocess.run(install, cwd=tmp_path, check=True)
        printed = subprocess.run(["node", "trade.mjs"], cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
        np.testing.assert_allclose([float(line.split()[-1]) for line in printed.splitlines()], expected)


@pytest.mark.slow
def test_with_all_inputs_none_is_optional_and_a_trader_still_takes_a_real_account(tmp_path):
    bp.Agent(bp.Rule("1")).export(path := tmp_path / "model.onnx", all_inputs=True)
    names = [x.name for x in onnxruntime.InferenceSession(path).get_inputs()]
    assert names == ["time", "bars", "state", "mode", "optional_bars", "real_units", "real_equity", "real_entry"]
    trader = bp.load_trader(path)
    trader.step(DAILY.iloc[0], units=2, equity=10 * DAILY.close.iloc[0])
    assert trader.order == pytest.approx(8)
