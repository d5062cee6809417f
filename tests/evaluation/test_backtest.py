import matplotlib
import numpy as np
import pandas as pd
import pytest
from arch.data import sp500

import btprep as bp
from btprep.simulation import rollout
from tests.helpers import lively, small_agent, small_policy

REAL = bp.read_bars(sp500.load())[:1500]  # longer than one compiled chunk
MARKET = bp.Market(fee=0.001, slippage=0.0005, episode_bars=20)


@pytest.fixture(scope="module")
def agent():
    return lively(small_agent(market=MARKET), REAL)


@pytest.fixture(scope="module")
def result(agent):
    return agent.backtest(REAL)


def test_backtrader_makes_the_same_trades_and_the_same_money(agent, result):
    audit = agent.backtest(REAL, engine="backtrader")
    assert set(result.frame.target) == {-1, 0, 1}
    pd.testing.assert_frame_equal(audit.frame, result.frame, rtol=1e-9)
    pd.testing.assert_frame_equal(audit.trades, result.trades, rtol=1e-9)


def test_the_trades_account_for_the_equity(result):
    trades = result.trades
    profit = trades["size"].sum() * REAL.close.iloc[-1] - (trades["size"] * trades.price + trades.fee).sum()
    assert result.total_return == pytest.approx(profit / MARKET.cash)
    changed = np.diff(result.frame.target, prepend=0) != 0
    assert list(trades.index) == list(result.frame.index[1:][changed[:-1]])


def test_buy_and_hold_buys_at_the_second_open_at_the_same_costs(result):
    bars = REAL.loc[result.frame.index]
    paid = min(bars.open.iloc[1] * 1.0005, bars.high.iloc[1]) * 1.001
    assert result.buy_and_hold_return == pytest.approx((bars.close.iloc[-1] - paid) / bars.close.iloc[0])


@pytest.mark.parametrize("count", [33, 300, 1100])
def test_later_bars_change_no_decision(agent, result, count):
    early = agent.backtest(REAL[:count]).frame
    pd.testing.assert_frame_equal(early, result.frame[: len(early)])


@pytest.mark.parametrize("scale", [1e-9, 1e5])
def test_the_scale_of_prices_changes_no_decision(agent, result, scale):
    scaled = agent.backtest(REAL * scale).frame
    pd.testing.assert_frame_equal(scaled[["target", "equity"]], result.frame[["target", "equity"]], rtol=1e-9)


def test_history_warms_up_the_features_and_is_not_traded(agent):
    warmup = agent.policy.warmup
    frame = agent.backtest(REAL[200:400], history=REAL[:200]).frame
    assert list(frame.index) == list(REAL.index[200:400])
    pd.testing.assert_frame_equal(frame, agent.backtest(REAL[200 - warmup : 400]).frame)
    assert len(agent.backtest(REAL[200:400], history=REAL[190:200]).frame) == 210 - warmup


@pytest.mark.parametrize("chunk", [4, pytest.param(rollout.STATIC_CHUNK, marks=pytest.mark.slow)])
def test_a_static_graph_decides_the_same(result, chunk, monkeypatch):
    monkeypatch.setattr(rollout, "STATIC_CHUNK", chunk)  # the graph has a copy of the step for each bar of a chunk
    static = lively(small_agent(small_policy(static_graph=True), market=MARKET), REAL).backtest(REAL[:200]).frame
    pd.testing.assert_frame_equal(static, result.frame[: len(static)])


@pytest.mark.parametrize("engine", ["simulator", "backtrader"])
def test_after_ruin_it_stays_flat(engine):
    result = lively(small_agent(market=bp.Market(fee=0.05, ruin=0.5)), REAL).backtest(REAL[:400], engine=engine)
    frame = result.frame
    assert result.ruined_at == frame.index[frame.equity <= 50_000][0]
    assert not frame.target[result.ruined_at :].any()
    assert frame.equity[result.ruined_at :][1:].nunique() == 1


def test_the_plot_shows_both_returns_and_the_target(result):
    matplotlib.use("agg")
    top, bottom = result.plot().axes
    ends = [line.get_ydata()[-1] for line in top.lines]
    assert ends == pytest.approx([result.total_return, result.buy_and_hold_return])
    np.testing.assert_array_equal(bottom.lines[0].get_ydata(), result.frame.target)


def test_a_column_that_the_reader_had_to_fill_in_counts_as_missing():
    agent = small_agent(small_policy(features=["zscore(volume, 8)", "atr(8) / close * 100"])).fit(REAL, 0)
    for bars, column in [(REAL.drop(columns="volume"), "volume"), (REAL[["close", "volume"]], "high")]:
        with pytest.raises(bp.DataError, match=f"reads the column '{column}'"):
            agent.backtest(bars)


def test_another_bar_size_is_a_warning(agent):
    with pytest.warns(bp.BtprepWarning, match="trained on bars of 1 day"):
        agent.backtest(bp.synthetic.sine(100))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bars": REAL[:32]}, "need 32 bars"),
        ({"bars": REAL[100:], "history": REAL[:101]}, "History must end before"),
        ({"bars": REAL[100:].tz_localize("UTC"), "history": REAL[:100]}, "time zone"),
        ({"bars": REAL, "engine": "backtrade"}, "Did you mean 'backtrader'"),
    ],
)
def test_a_bad_backtest_is_explained(agent, arguments, message):
    with pytest.raises(bp.BtprepError, match=message):
        agent.backtest(**arguments)


@pytest.mark.parametrize(("ratio", "words"), [(2, "2:1"), (1.5, "3:2"), (0.1, "1:10")])
def test_a_likely_split_is_named_in_the_verdict_of_what_held_through_it(ratio, words):
    bars = REAL[:200].copy()
    bars.loc[: bars.index[99], ["open", "high", "low", "close"]] *= ratio
    through, around = (pd.Series(1.0 * (np.arange(200) != flat), bars.index) for flat in (50, 98))
    assert f"a {words} split at {bars.index[100].date()}" in str(bp.backtest(through, bars).verdict())
    assert bp.backtest(around, bars).verdict().caveats == ()
