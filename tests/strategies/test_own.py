"""A subclass of `bp.Strategy` decides as the same logic does in a plain loop, in every part of the pipeline."""

import functools

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from tests.market.markets import REAL
from tests.strategies import test_every_kind as ways
from tests.strategies.kinds import MARKET, TEST, TRAIN


class CoolOff(bp.Strategy):
    """Follows the trend, but stays out for `pause` decisions after an open loss of `loss`."""

    def __init__(self, loss, pause=3):
        super().__init__({"trend": "sign(close - sma(close, 10))"}, state={"wait": 0})
        self.loss, self.pause = loss, pause

    def decide(self, xp, features, account, state):
        state["wait"] = xp.where(account.open_return < -self.loss, self.pause, xp.maximum(state["wait"] - 1, 0))
        return xp.where(state["wait"] > 0, 0, features["trend"])


def strategy_of(decide, features=None, state=None):
    kind = type("Own", (bp.Strategy,), {"decide": lambda _, *arguments: decide(*arguments)})
    return kind(features or {"gap": "close / sma(close, 10) - 1"}, state)


@functools.cache
def cooling():
    return bp.Agent(CoolOff(0.005), MARKET.model_copy(update={"stop_loss": None}))


@functools.cache
def by_hand():
    """The position changes side or goes flat each time, so the entry price is always the open after that change."""
    trend = np.sign(REAL.close - REAL.close.rolling(10).mean())
    held, entry, wait, targets, pauses = 0, np.nan, 0, [0], 0
    for time, bar in TEST.iterrows():
        if targets[-1] != held:
            held, entry = targets[-1], bar.open
        lost = held * (bar.close / entry - 1) < -0.005
        wait, pauses = 3 if lost else max(wait - 1, 0), pauses + lost
        targets.append(0 if wait else trend[time])
    assert pauses > 5
    return targets[1:]


def backtested(agent, folder):
    return agent.backtest(TEST, TRAIN).frame.target


def loaded(agent, folder):
    agent.save(folder)
    with pytest.raises(bp.RunError, match="custom_objects"):
        bp.load(folder)
    agent.live().warm_up(TRAIN).save(folder / "state")
    trader = bp.load(folder, {"CoolOff": CoolOff}).live(folder / "state")
    return [trader.step(bar) for bar in TEST.itertuples()]


@pytest.mark.parametrize(
    "way", [backtested, ways.audited, ways.live, loaded, *map(ways.slow, [ways.exported, ways.in_onnx])]
)
def test_it_decides_as_a_plain_loop_does(way, tmp_path):
    np.testing.assert_array_equal(way(cooling(), tmp_path), by_hand())


def test_a_traders_state_belongs_to_the_strategys_arguments(tmp_path):
    cooling().live().warm_up(TRAIN).save(tmp_path / "state")
    with pytest.raises(bp.BtprepError, match="agent"):
        bp.Agent(CoolOff(0.005, pause=np.int64(4)), cooling().market).live(tmp_path / "state")


def test_the_account_view_is_the_backtests_account():
    """The strategy adds the fields into its position, from which they can be read back."""

    def decide(xp, features, account, state):
        seen = account.exposure / 10 + account.drawdown + account.equity / 1e6 + account.position / 4
        return xp.where(account.bars_held >= 2, xp.sign(features["gap"]) / 4 + seen, account.position)

    result = bp.Agent(strategy_of(decide)).backtest(TEST, TRAIN)
    frame, side = result.frame, np.sign(REAL.close - REAL.close.rolling(10).mean())[TEST.index]
    last = frame.target.shift(fill_value=0)
    seen = result.exposures.squeeze() / 10 + 1 - frame.equity / frame.equity.cummax() + frame.equity / 1e6 + last / 4
    changes = np.arange(len(frame)) % 2 == 0
    np.testing.assert_allclose(frame.target[2:], (side / 4 + seen).where(changes, last)[2:], rtol=1e-9)


def test_an_assets_state_moves_only_on_its_own_decisions_in_a_backtest_and_live():
    def decide(xp, features, account, state):
        state["count"] = state["count"] + 1
        return state["count"] / 100 + 0 / features["price"]  # NaN wherever the price is a placeholder

    bars = {"early": REAL[:30].drop(REAL.index[20]), "late": REAL[10:30]}
    strategy = strategy_of(decide, {"price": "sma(close, 3)", "same": "sma(close, 3)"}, {"count": 10})
    agent = bp.Agent(strategy, bp.Market(portfolio=True, allocation="weights"))
    targets = agent.backtest(bars).frame.filter(like="target")
    for symbol, frame in bars.items():
        counts = pd.Series(11.0 + np.arange(len(frame) - 2), frame.index[2:])
        expected = counts.reindex(targets.index).ffill().fillna(0) / 100
        np.testing.assert_allclose(targets[f"target_{symbol}"], expected, rtol=1e-12)
    trader = agent.live(symbols=list(bars))
    found = [trader.step({s: x.loc[time] for s, x in bars.items() if time in x.index}) for time in REAL.index[:30]]
    np.testing.assert_allclose(pd.DataFrame(found[2:]), targets, rtol=1e-12)


class Standardised(bp.Strategy):
    def __init__(self):
        super().__init__({"move": "standardise(returns(close))"})

    def decide(self, xp, features, account, state):
        return features["move"] / 100


def test_a_standardiser_is_fitted_saved_and_counted_as_training(tmp_path):
    bp.Agent(Standardised()).fit(TRAIN).save(tmp_path)
    agent, returns = bp.load(tmp_path, {"Standardised": Standardised}), REAL.close.pct_change()
    expected = (returns[TEST.index] - returns[TRAIN.index].mean()) / returns[TRAIN.index].std(ddof=0) / 100
    np.testing.assert_allclose(agent.backtest(TEST, TRAIN).frame.target, expected, rtol=1e-6)
    assert agent.backtest(TRAIN).trained_on == 1
    agent._state.start_afresh()
    assert not agent.policy.features.fitted


def remembers_on_itself(xp, features, account, state):
    cooling().policy.pause += 1


@pytest.mark.parametrize(
    ("decide", "message"),
    [
        (lambda xp, features, account, state: 1 if features["gap"] > 0 else 0, "Write xp.where in place of if"),
        (lambda xp, features, account, state: features["gpa"], "Own.decide failed.*gpa"),
        (lambda xp, features, account, state: None, "must give one array as its position"),
        (lambda xp, features, account, state: (features["gap"], state), "must give one array as its position"),
        (lambda xp, features, account, state: xp.ones([1, 3]), "one number for each asset"),
        (lambda xp, features, account, state: state.setdefault("wait", 0), r"adds or removes state\['wait'\]"),
        (remembers_on_itself, "cannot change its pause after __init__"),
    ],
)
def test_a_mistake_in_decide_is_explained(decide, message):
    with pytest.raises(bp.ConfigError, match=message):
        bp.Agent(strategy_of(decide)).backtest(TEST)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["close"],), "features must name"),
        (({},), "features must name"),
        (({"bank": "ema(close, [3, 5])"},), "one channel, but .* gives 2"),
        (({"all": 'col("x*")'},), "is a pattern"),
        (({"price": "close"}, {"wait": "soon"}), "state must name numbers"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(bp.ConfigError, match=message):
        bp.Strategy(*arguments)


@pytest.mark.parametrize(
    ("constructor", "message"),
    [
        (lambda self: None, r"must start with super\(\).__init__"),
        (lambda self: bp.Strategy.__init__(self, {"x": "close"}) or setattr(self, "features", []), "another name"),
    ],
)
def test_a_constructor_that_breaks_the_base_class_is_refused(constructor, message):
    with pytest.raises(bp.ConfigError, match=message):
        type("Own", (bp.Strategy,), {"__init__": constructor})()


def test_an_infinite_position_is_an_error_and_not_a_full_one():
    with pytest.raises(bp.DataError, match="nan"):
        bp.Agent(strategy_of(lambda xp, features, account, state: 1 / account.position)).backtest(TEST)
