"""Rules, and positions made elsewhere, against backtrader's own indicators and a plain account."""

import warnings

import backtrader as bt
import numpy as np
import pandas as pd
import pytest

import btprep as bp
from tests.live.agents import STOCKS, rows_of, stepped
from tests.market.markets import REAL, trade

BARS, MARKET = REAL[:600], bp.Market(fee=0.0005)
MOMENTUM = np.sign(BARS.close.diff(5))


class Crossover(bt.Strategy):
    """As backtrader's users write it."""

    def __init__(self):
        self.cross, self.fills = bt.ind.CrossOver(bt.ind.EMA(period=5), bt.ind.SMA(period=20)), []

    def next(self):
        if self.cross[0]:
            self.order_target_size(target=max(self.cross[0], 0) * self.broker.getvalue() / self.data.close[0])

    def notify_order(self, order):
        if order.status == order.Completed:
            self.fills.append((bt.num2date(order.executed.dt), order.executed.size, order.executed.price))


def test_a_crossover_fills_as_an_ordinary_backtrader_strategy_does():
    cerebro = bt.Cerebro(stdstats=False)
    cerebro.adddata(bt.feeds.PandasData(dataname=BARS))
    cerebro.broker.setcash(MARKET.cash)
    cerebro.broker.setcommission(commission=MARKET.fee, leverage=1024)
    cerebro.addstrategy(Crossover)
    times, sizes, prices = zip(*cerebro.run()[0].fills, strict=True)
    cross = "cross(ema(close, 5), sma(close, 20))"
    result = bp.Agent(bp.Rule(f"hold({cross} > 0, {cross} < 0)"), MARKET).backtest(BARS)
    assert result.trades.index.tolist() == list(times)
    assert len(times) > 20
    np.testing.assert_allclose(result.trades[["size", "price"]].T, [sizes, prices], rtol=1e-9)
    assert result.frame.equity.iloc[-1] == pytest.approx(cerebro.broker.getvalue(), rel=1e-9)


def test_a_rule_that_has_met_no_bars_is_saved_and_learns_their_size_live_across_restarts(tmp_path):
    """Its hours depend on that size. The first step between the bars is a weekend, which must not set it."""
    hourly = BARS[:90].set_axis(pd.date_range("2024-01-08", periods=90, freq="h"))
    hourly = hourly.rename(index={hourly.index[0]: pd.Timestamp("2024-01-05 22:00")})
    market = bp.Market(hours="Mon-Fri 03:00-20:00")
    bp.Agent(bp.Rule("sign(diff(close, 2)) / 2"), market).save(tmp_path / "run")
    agent, found = bp.load(tmp_path / "run"), []
    with pytest.raises(bp.RunError, match="hours depend on the size"):
        agent.export(tmp_path / "model")
    trader = agent.live()
    for bar in hourly.itertuples():
        found.append(trader.step(bar))
        trader.save(tmp_path / "state")
        trader = agent.live(tmp_path / "state")
    expected = agent.backtest(hourly).frame.target
    assert found == [None, None, *expected]
    assert set(expected) == {-0.5, 0, 0.5}


def test_a_rule_trades_a_portfolio_live_as_its_targets_do_in_a_backtest():
    market = bp.Market(portfolio=True, leverage=2)
    agent = bp.Agent(bp.Rule("sign(close - open) / 2"), market)
    targets = pd.DataFrame({symbol: np.sign(x.close - x.open) / 2 for symbol, x in STOCKS.items()})
    expected = bp.backtest(targets, STOCKS, market).frame.filter(regex="^(target|equity)")
    sizes = expected.filter(like="target").abs()
    assert sizes[sizes > 0].min().tolist() == pytest.approx([1 / 3] * 3)  # and more while fewer are listed
    found = stepped(agent.live(symbols=list(STOCKS)), rows_of(STOCKS))
    np.testing.assert_allclose(found[expected.columns], expected, rtol=1e-9)


def test_a_rule_with_a_standardiser_must_be_fitted_and_then_counts_as_trained():
    agent = bp.Agent(bp.Rule("clip(standardise(diff(log(close))), -1, 1)"), MARKET)
    with pytest.raises(bp.BtprepError, match=r"fit"):
        agent.backtest(BARS)
    with pytest.raises(bp.RunError, match="Call fit"):
        agent.live()
    returns = np.log(BARS.close).diff()
    result = agent.fit(BARS[:300]).backtest(BARS)
    scaled = (returns - returns[:300].mean()) / returns[:300].std(ddof=0)
    np.testing.assert_allclose(result.frame.target, scaled[1:].clip(-1, 1), rtol=1e-9)
    assert result.trained_on == pytest.approx(299 / 599)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("ema(close, [3, 5])", r"gives 2 channels. Pick one.*'ema\(close, 3\)'"),
        ("macd(close)", "gives 3 channels. Pick one"),
        (["sign(close)"], "one expression as text"),
        ('col("c*")', "is a pattern"),
        ("sine(close)", "no function 'sine'"),
    ],
)
def test_a_rule_that_is_no_position_is_refused(expression, message):
    with pytest.raises(bp.ConfigError, match=message):
        bp.Rule(expression)


def test_what_only_a_policy_has_is_refused_by_name():
    agent = bp.Agent(bp.Rule("sign(clos)"))
    with pytest.raises(bp.DataError, match="reads the column 'clos'"):
        agent.backtest(BARS)
    for call in (agent.read_out, agent.profile, lambda _: agent.fit(lambda: None)):
        with pytest.raises(bp.ConfigError, match="not for a Rule"):
            call(BARS)


@pytest.mark.parametrize("engine", ["simulator", "backtrader"])
def test_targets_are_traded_as_a_plain_account_does_and_blanks_keep_the_last(engine):
    sizes = np.linspace(0.3, 0.4, len(BARS))  # no two are equal, since a repeated target would be a new order
    sparse = (sizes * MOMENTUM).where(np.arange(len(BARS)) % 3 > 0)[::2].sample(frac=1, random_state=0)
    expected = trade(MARKET, BARS, sparse.reindex(BARS.index).ffill().fillna(0).to_numpy())
    found = bp.backtest(sparse, BARS, MARKET, engine=engine)
    pd.testing.assert_frame_equal(found.frame, expected.frame, rtol=1e-9)
    assert len(found.trades) > 50


def test_targets_in_another_zone_and_of_several_instruments_apart():
    bars = {"a": BARS.tz_localize("UTC"), "b": BARS[50:].tz_localize("UTC")}
    targets = pd.DataFrame({"b": MOMENTUM > 0, "a": MOMENTUM}).tz_localize("UTC").tz_convert("Asia/Tokyo")
    found = bp.backtest(targets, bars, MARKET)
    assert found["a"].frame.target.tolist() == MOMENTUM.fillna(0).tolist()
    assert found["b"].frame.target.tolist() == (MOMENTUM > 0)[50:].tolist()


@pytest.mark.parametrize(
    ("targets", "bars", "message"),
    [
        (MOMENTUM.shift(freq="1h"), BARS, "1999-01-04T01:00:00, which is no bar's time"),
        (MOMENTUM.tz_localize("UTC"), bp.synthetic.trend(50).bars, r"04T00:00:00\+00:00, with a zone, but the bars"),
        (MOMENTUM, BARS.tz_localize("UTC"), "with no zone"),
        (MOMENTUM.replace(-1, -np.inf), BARS, "'-inf' at 1999-01-12T00:00:00, which is not a finite number"),
        (MOMENTUM.map({1: "buy"}), BARS, "'buy' at 1999-01-11"),
        (pd.concat([MOMENTUM, MOMENTUM[9:]]), BARS, "1999-01-15T00:00:00, a second time"),
        (MOMENTUM.reset_index(drop=True), BARS, "which is no time"),
        (BARS, MOMENTUM, r"as in backtest\(targets, bars\)"),
        (MOMENTUM[:0], BARS, "are empty"),
        (MOMENTUM.to_numpy(), BARS, "must be a Series"),
        (MOMENTUM, {"a": BARS, "b": BARS}, "must be a DataFrame"),
        (pd.DataFrame({"a": MOMENTUM, "<c>": MOMENTUM}), {"a": BARS, "b": BARS}, "symbol '<c>', which is not traded"),
        (pd.DataFrame({"a": MOMENTUM}), {"a": BARS, "b": BARS}, "0 columns for 'b'"),
    ],
)
def test_bad_targets_are_refused_with_the_first_fault(targets, bars, message):
    with pytest.raises(bp.DataError, match=message):
        bp.backtest(targets, bars, MARKET)


@pytest.mark.parametrize("horizon", [1, 3, 5, 20])
def test_a_label_that_was_not_shifted_gets_a_warning_and_a_shifted_one_none(horizon):
    label = np.sign(BARS.close.diff(horizon).shift(-horizon))
    with pytest.warns(bp.BtprepWarning, match="implausibly good"):
        bp.backtest(label, BARS, MARKET)
    with warnings.catch_warnings():
        warnings.simplefilter("error", bp.BtprepWarning)
        bp.backtest(label.shift(horizon), BARS, MARKET)


@pytest.mark.parametrize(("engine", "count"), [("simulator", 23), ("backtrader", 2)])
def test_each_column_of_targets_is_backtested_as_it_would_be_alone(engine, count):
    market = bp.Market(fee=0.001, stop_loss=0.02, max_drawdown=0.2)
    targets = pd.DataFrame({("momentum", n): np.sign(BARS.close.diff(n)) for n in range(2, 2 + count)})[30:]
    results = bp.backtest(targets, BARS, market, engine=engine)
    assert list(results) == list(targets)
    assert len({result.total_return for result in results.values()}) == count
    for name, result in results.items():
        alone = bp.backtest(targets[name], BARS, market)
        for table in ("frame", "trades", "round_trips"):
            pd.testing.assert_frame_equal(getattr(result, table), getattr(alone, table), rtol=1e-9)


def test_a_column_of_targets_is_named_in_its_error_or_warning():
    with pytest.raises(bp.DataError, match="in the column 'b' have"):
        bp.backtest(pd.DataFrame({"a": MOMENTUM, "b": np.inf}), BARS)
    with pytest.raises(bp.DataError, match="several columns called 'close'"):
        bp.backtest(pd.concat([MOMENTUM, MOMENTUM], axis=1), BARS)
    with pytest.warns(bp.BtprepWarning, match="in the column 'b' have a correlation"):
        bp.backtest(pd.DataFrame({"a": MOMENTUM, "b": MOMENTUM.shift(-5)}), BARS, MARKET)


def test_a_long_backtest_in_long_chunks_equals_one_in_short(monkeypatch):
    bars = bp.synthetic.random_walk(20_000)
    targets = np.sign(bars.close.diff(50))
    short = bp.backtest(targets, bars, MARKET)
    monkeypatch.setattr("btprep.simulation.rollout.LONG_BACKTEST", 1)
    pd.testing.assert_frame_equal(bp.backtest(targets, bars, MARKET).frame, short.frame, rtol=1e-12)


def test_look_ahead_is_seen_in_a_sample_of_many_bars():
    bars = bp.synthetic.random_walk(20_000)
    with pytest.warns(bp.BtprepWarning, match="may look ahead"):
        bp.backtest(np.sign(bars.close.diff().shift(-1)), bars, MARKET)
