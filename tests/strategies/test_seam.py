"""A strategy with no network goes through every loop but training's, and each gives what a plain loop does."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from btprep.data.calendar import epoch_seconds
from btprep.data.instruments import as_instruments
from btprep.data.schema import DataSchema
from btprep.evaluation.backtest import Backtester
from btprep.layers import Features
from btprep.live.export import export
from btprep.live.step import CompiledModel
from btprep.strategies.strategy import Decision, Input, StrategyProtocol
from tests.market.markets import REAL, trade

BARS, MARKET = REAL[:120], bp.Market(fee=0.001, stop_loss=0.02)


class Confirmed(StrategyProtocol):
    """Follows the side of the average that the close is on, once it has been there for two bars."""

    def __init__(self):
        self.inputs = {"gap": Input(Features("close - sma(close, 5)", ["close"]))}

    def initial_state(self, batch_size, positions):
        return {"side": np.zeros((batch_size, positions))}

    def decide(self, observation, state):
        side = tf.sign(observation.encodings["gap"][..., 0])
        return Decision(tf.where(side == state["side"], side, observation.account.target), {"side": side})


@pytest.fixture(scope="module")
def expected():
    """Its rule reads the account's target, which a stop changes. So the plain engine is run until that settles."""
    side = np.sign(BARS.close - BARS.close.rolling(5).mean())[4:]
    targets = pd.Series(0.0, side.index)
    for _ in range(len(side)):
        frame = trade(MARKET, BARS[4:], side.where(side == side.shift(), targets.shift(fill_value=0)).to_numpy()).frame
        if frame.target.equals(targets):
            break
        targets = frame.target
    assert (targets.diff() != 0).sum() > 10
    assert (targets[5:] == 0).any(), "no stop was hit"
    return frame[["target", "equity"]]


def test_on_both_engines(expected):
    audit = Backtester(Confirmed(), MARKET).audit(as_instruments(BARS), history=None)
    for result in (audit.simulator, audit.backtrader):
        pd.testing.assert_frame_equal(result.frame[["target", "equity"]], expected, rtol=1e-9)


def test_live_and_across_a_restart(expected, tmp_path):
    model, found = CompiledModel(Confirmed(), MARKET, DataSchema.of([BARS])), []
    trader = bp.Trader(model).warm_up(BARS[:4])
    for count, bar in enumerate(BARS[4:].itertuples()):
        found.append((trader.step(bar), trader.equity))
        if count % 10 == 0:
            trader.save(tmp_path / "state")
            trader = bp.Trader(model, tmp_path / "state")
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_exported(expected, tmp_path):
    export(Confirmed(), MARKET, DataSchema.of([BARS]), tmp_path / "model", symbols=None)
    model, found = tf.saved_model.load(tmp_path / "model"), []
    state = model.initial_state()["state"]
    for time, bar in zip(epoch_seconds(BARS.index), BARS.to_numpy()[:, None, :5], strict=True):
        out = model.step(time, bar, state)
        state = out["state"]
        found.append((out["target"][0], out["equity"][0]))
    np.testing.assert_allclose(found[4:], expected, rtol=1e-9)
