"""Orders that nobody wanted: on a bad tick or an unannounced split, after missed runs, or twice."""

import functools
import sys

import backtrader as bt
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from tests.live.feeds import HOURLY, NEW, PAST, RULE, scaled, set_clock, silence, trend
from tests.live.test_feed_times import Live
from tests.live.test_feed_times import run as run_cerebro

STATE = "--state", "state", "--skip-seen"
TIMES = pd.date_range("2023-01-02", periods=20, freq="h", tz="UTC", name="time")
doubt = functools.partial(pytest.warns, bp.BtprepWarning, match="is doubted, so it gets no order")


def told(closes, signals):
    """Bars that open at the last close, with the position to take in the column `signal`."""
    close = pd.Series(closes, TIMES[: len(closes)], dtype=float)
    first = close.shift().fillna(close)
    prices = {"open": first, "high": np.maximum(first, close), "low": np.minimum(first, close), "close": close}
    return pd.DataFrame(prices | {"volume": 1.0, "signal": np.broadcast_to(signals, len(close)) * 1.0})


@functools.cache
def obedient(portfolio=False):
    market = bp.Market(fee=0, intrabar=True, stop_loss=0.05, max_drawdown=0.1, portfolio=portfolio)
    return bp.Agent(bp.Rule("signal"), market)


def holding_ten():
    """A trader whose real account of 1,000 holds 10 units at 100, and the bars so far."""
    trader, bars = obedient().live(), told([100, 100], 1)
    trader.step(bars.iloc[0], units=0, equity=1000)
    trader.step(bars.iloc[1], units=10, equity=1000, entry=100)
    return trader, bars


def test_a_bad_tick_gets_no_order_and_leaves_no_trace():
    (trader, _), bars = (
        holding_ten(),
        told([100, 100, 1, 100], [1, 1, -1, 1]).assign(open=100.0, low=[100, 100, 1, 100]),
    )
    levels = trader.levels
    with doubt(match="close is 1, after a close of 100.*confirm=True"):
        assert trader.step(bars.iloc[2], units=10, equity=10) == 1
    assert (trader.order, trader.wanted, trader.held, trader.levels, trader.doubted) == (0, 10, 10, levels, [""])
    trader.step(bars.iloc[3], units=10, equity=1000)
    assert (trader.order, trader.halted, trader.levels, trader.doubted) == (0, False, levels, [])


@pytest.mark.parametrize("further", [1, 0.1])
def test_the_next_bar_confirms_a_crash_and_the_features_have_both(further, tmp_path):
    bars = pd.concat([NEW[:5], scaled(NEW[5:6], 0.2), scaled(NEW[6:12], 0.2 * further)])
    agent = bp.Agent(bp.Rule("sma(close, 4) / 1000"), bp.Market(ruin=0))
    trader = agent.live().warm_up(bars[:5])
    with doubt():
        trader.step(bars.iloc[5])
    trader.save(tmp_path / "state")
    trader = agent.live(tmp_path / "state")
    with silence():
        found = [trader.step(bar) for bar in bars[6:].itertuples()]
    np.testing.assert_allclose(found, bars.close.rolling(4).mean()[6:] / 1000)


def test_one_flag_confirms_a_crash_and_a_later_bar_of_the_same_file_needs_none(predict):
    bars = pd.concat([NEW[:5], scaled(NEW[5:7], 0.2)])
    expected = trend().backtest(bars, PAST).frame
    _, answers, said = predict(bars[:6], *STATE, "--history", PAST)
    assert (answers[-1]["order"], answers[-1]["doubted"], "--confirm" in said) == (0, [""], True)
    assert predict(bars[:6], *STATE)[1] == []
    (confirmed,) = predict(bars[:6], *STATE, "--confirm")[1]
    assert predict(bars[:6], *STATE, "--confirm")[1] == []
    _, whole, said = predict(bars, "--history", PAST)
    assert (confirmed, "doubted" in said) == (whole[-2], False)
    np.testing.assert_allclose([[x["target"], x["equity"]] for x in whole], expected[["target", "equity"]])


def test_a_doubted_bar_that_comes_again_mended_is_taken_in(predict):
    predict(pd.concat([NEW[:5], scaled(NEW[5:6], 0.01)]), *STATE, "--history", PAST)
    _, answers, said = predict(NEW[:20], *STATE)
    assert ([x["target"] for x in answers], said) == (trend().backtest(NEW[:20], PAST).frame.target[6:].tolist(), "")


def test_in_a_portfolio_only_the_doubted_symbol_waits_and_confirming_it_repeats_no_order():
    a, b = told([100, 100, 40], [1, 1, -1]), told([50, 50, 50], [0, 0, 1])
    trader = obedient(portfolio=True).live()
    for row, (units, equity) in enumerate([(0, 1000), (5, 1000)]):
        trader.step({"a": a.iloc[row], "b": b.iloc[row]}, units={"a": units, "b": 0}, equity=equity)
    with doubt(match="bar of a"):
        trader.step({"a": a.iloc[2], "b": b.iloc[2]}, units={"a": 5, "b": 0}, equity=950)
    assert (trader.order, trader.doubted) == ({"a": 0, "b": 10}, ["a"])
    trader.step({"a": a.iloc[2]}, confirm=True)
    assert trader.order == pytest.approx({"a": -5 - 475 / 40, "b": 9.5 - 10})


def test_a_first_report_that_a_doubted_price_may_have_moved_sizes_no_order():
    a, b = told([100, 10_000], 1), told([50, 50], [0, 1])
    trader = obedient(portfolio=True).live().warm_up({"a": a[:1], "b": b[:1]})
    with doubt():
        trader.step({"a": a.iloc[1], "b": b.iloc[1]}, units={"a": 5, "b": 0}, equity=50_500)
    assert trader.order == {"a": 0, "b": 0}


@pytest.mark.parametrize("split", [4, 1.25, 0.1])
def test_a_split_that_only_the_units_show_gets_no_order_until_the_history_is_restated(split):
    (trader, _), after = holding_ten(), scaled(told([100] * 5, [1, 1, -1, -1, -1]), 1 / split)
    for row in (2, 3):
        with doubt(match="units have changed unasked.*restate"):
            trader.step(after.iloc[row], units=10 * split, equity=1000)
        assert (trader.order, trader.wanted, trader.held) == (0, 10 * split, 10 * split)
    new = trader.restate(after).unseen(after[:4])
    assert trader.step(new, units=10 * split, equity=1000) == -1
    assert trader.order == pytest.approx(-20 * split)


def test_a_split_during_missed_runs_is_found_at_the_next_report(predict):
    bars = pd.concat([told([100, 100], 1), told([25] * 5, -1)[2:]])
    predict(bars[:2], *STATE, "--units", 10, "--equity", 1000, agent=obedient)
    _, answers, said = predict(bars, *STATE, "--units", 40, "--equity", 1000, agent=obedient)
    assert ([x["order"] for x in answers], "as after a split" in said) == ([None, None, 0], True)
    (answer,) = predict(bars, *STATE, "--units", 40, "--equity", 1000, "--confirm", agent=obedient)[1]
    assert answer["order"] == pytest.approx(-80)


@pytest.mark.parametrize(
    ("closes", "signals", "before", "now", "order"),
    [
        ([100, 100, 100, 100], [0, 1, 1, 1], 0, 0, 50),
        ([100, 100, 90, 100], [0, 1, 1, 1], 0, 0, 50),
        ([100, 100, 100, 116, 116, 125], [1, 1, 0, 1, 1, 1], 50, 50, -10),
        ([100, 100, 100, 100], [1, 1, 1, 1], 50, 0, 0),
        ([100, 100, 100, 100], [1, 0, 1, 1], 50, 0, 50),
        ([100, 90, 100, 100], [1, 1, 1, 1], 50, 50, -50),
    ],
    ids=["entry on paper", "stop on paper", "size on paper", "real stop", "real stop, new signal", "stop not rested"],
)
def test_after_missed_runs_only_what_the_real_account_did_counts(predict, closes, signals, before, now, order):
    bars = told(closes, signals)
    predict(bars[:1], *STATE, "--units", before, "--equity", 5000, agent=obedient)
    *missed, last = predict(bars, *STATE, "--units", now, "--equity", 5000, agent=obedient)[1]
    assert ({x["order"] for x in missed}, last["order"], last["halted"]) == ({None}, pytest.approx(order), False)


def test_a_gain_on_paper_is_no_real_accounts_peak():
    trader, bars = obedient().live(), told([100, 100, 116, 116, 116], [0, 1, 1, 1, 1])
    for row, bar in enumerate(bars.itertuples()):
        trader.step(bar, **{} if row in (1, 2) else {"units": 0, "equity": 5000})
        assert not trader.halted
    assert trader.order == pytest.approx(5000 / 116)


def test_a_first_report_inherits_no_halt_or_stop_from_paper():
    trader, bars = (
        obedient().live(),
        told([100, 100, 60, 60], 1).assign(open=[100, 100, 60, 60], high=[100, 100, 60, 60]),
    )
    with pytest.warns(bp.BtprepWarning, match="halted"):
        [trader.step(bar) for bar in bars[:3].itertuples()]
    trader.step(bars.iloc[3], units=0, equity=600)
    assert (trader.halted, trader.order) == (False, 10)


@pytest.mark.parametrize("real", [False, True])
def test_an_order_is_given_once_while_its_symbol_has_no_bar(real):
    trader, bars, orders = obedient(portfolio=True).live(), told([100] * 4, 1), []
    for row in range(4):
        account = {"units": {"a": 500 * (row == 3), "b": 500 * (row > 0)}, "equity": 100_000} if real else {}
        trader.step({"a": bars.iloc[row] if row in (0, 3) else None, "b": bars.iloc[row]}, **account)
        orders.append(trader.order["a"])
    assert orders == [500, 0, 0, 0]


@pytest.mark.parametrize(("rows", "units", "orders"), [(2, 0, [None, 10]), (1, 0, [10]), (1, 4, [6]), (1, 10, [0])])
def test_an_order_that_could_not_be_printed_comes_once(predict, monkeypatch, rows, units, orders):
    def full(*_, **__):
        raise bp.RunError("No room.")

    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["btprep.cli.predict"], "print", full, raising=False)
        assert predict(told([100], 1), *STATE, "--units", 0, "--equity", 1000, agent=obedient)[:2] == (2, [])
    answers = predict(told([100] * rows, 1), *STATE, "--units", units, "--equity", 1000, agent=obedient)[1]
    assert [x["order"] for x in answers] == orders


def test_of_several_reported_bars_only_the_last_has_an_order(predict):
    bars = told([100] * 3, 1).assign(units=0.0, value=1000.0)
    answers = predict(bars, "--units", "units", "--equity", "value", agent=obedient)[1]
    assert [x["order"] for x in answers] == [None, None, 10]


def test_the_export_doubts_confirms_and_refuses_as_a_trader_does(tmp_path):
    obedient().export(tmp_path / "model")
    model = tf.saved_model.load(tmp_path / "model")

    def step(state, hour, close, signal, units):
        time, bars = np.float64(TIMES[0].timestamp() + 3600 * hour), np.array([[close] * 4 + [1.0, signal]])
        out = model.step_real(time, bars, state, *np.array([[units], [1000], [np.nan]]))
        return out["state"], [out[name].numpy().item() for name in ("order", "wanted", "held", "doubted")]

    state, _ = step(step(model.initial_state()["state"], 0, 100, 1, 0)[0], 1, 100, 1, 10)
    doubting, found = step(state, 2, 1, -1, 10)
    assert found == [0, 10, 10, 1]
    assert step(doubting, 3, 100, 1, 10)[1] == [0, 10, 10, 0]
    confirmed = model.confirm(state)["state"]
    assert step(doubting, 3, 1, -1, 10)[1] == step(confirmed, 2, 1, -1, 10)[1] == [-1010, -1000, 10, 0]
    assert step(step(state, 2, 25, -1, 40)[0], 3, 25, -1, 40)[1] == [0, 40, 40, 2]
    with pytest.raises(tf.errors.InvalidArgumentError, match="in the future"):
        step(state, 200 * 365 * 24, 100, 1, 10)


def test_in_a_cerebro_a_bad_tick_gets_no_order():
    bars = pd.concat([NEW[:20], scaled(NEW[20:21], 0.01), NEW[21:30]])
    with pytest.warns(bp.BtprepWarning, match="1 bar missing"), doubt():
        strategy = run_cerebro(trend(), bt.feeds.PandasData(dataname=bars), history=PAST)
    assert 21 not in strategy.ordered_at
    assert strategy.target == trend().backtest(NEW[:30], PAST).frame.target.iloc[-1] != 0


def test_in_a_cerebro_only_a_live_feeds_bars_must_have_closed(monkeypatch):
    set_clock(monkeypatch, NEW.index[8] + pd.Timedelta("20min"))
    with pytest.warns(bp.BtprepWarning, match="held back|in the future") as said:
        strategy = run_cerebro(trend(), Live(dataname=NEW[:10], statuses={0: Live.LIVE}), history=PAST)
    assert (strategy._trader.time, len(said)) == (NEW.index[7], 2)
    assert run_cerebro(trend(), bt.feeds.PandasData(dataname=NEW[:10]), history=PAST)._trader.time == NEW.index[9]


@pytest.mark.parametrize("fitted_first", [True, False])
def test_an_ensemble_watches_each_member_by_its_own_range(fitted_first):
    members = [bp.Agent(bp.Rule(rule)) for rule in (RULE, "volume / 100", "volume / 100")]
    ensemble = None if fitted_first else bp.Agent(bp.Ensemble(members))
    for member, most in zip(members, [90.0, 90.0, 30.0], strict=True):
        member.fit(PAST.assign(volume=np.resize([10.0, most], len(PAST))))
    trader = (ensemble or bp.Agent(bp.Ensemble(members))).live()
    with pytest.warns(bp.BtprepWarning, match="'member 2, volume / 100' is 0.5 at .* 0.3 in training. The"):
        [trader.step(bar) for bar in HOURLY[:5].assign(volume=50.0).itertuples()]


def test_only_a_state_or_an_export_is_replaced(tmp_path):
    (prices := tmp_path / "prices.csv").write_text(text := PAST.to_csv())
    with pytest.raises(bp.RunError, match="other than a trader's state"):
        trend().live().save(prices)
    assert prices.read_text() == text
    trend().live().save(prices, overwrite=True)
    tf.saved_model.save(tf.Module(), tmp_path / "theirs")
    with pytest.raises(bp.RunError, match="other than an earlier export"):
        trend().export(tmp_path / "theirs")
