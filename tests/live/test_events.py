"""Dividends, splits, rolls and currencies on live bars: the decisions of a backtest, in real units."""

import functools

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from btprep.data.calendar import epoch_seconds
from btprep.live.replaying import replay_journal
from tests.live.agents import rows_of
from tests.live.feeds import hourly, scaled, silence

STATE = "--state", "state", "--skip-seen"
RULE, HISTORY = "sign(close - sma(close, 6))", 10
DIVIDENDS, SPLITS = {14: 2.0, 22: 1.0, 33: 0.25, 34: 0.25}, {27: 4.0, 41: 0.5}


def announcing():
    """Traded prices with columns of events."""
    bars = hourly(50, seed=5).assign(dividend=0.0, split=0.0)
    for row in sorted([*DIVIDENDS, *SPLITS]):
        dividend, split = DIVIDENDS.get(row, 0.0), SPLITS.get(row, 0.0)
        bars.iloc[row:, :4] *= 1 / (split or 1) - dividend / bars.close.iloc[row - 1]
        bars.iloc[row, 5:] = dividend, split
    return bars


TRADED = announcing()


def with_adjusted_close(bars):
    """As a vendor would give these bars if it were asked after their last."""
    return bars.drop(columns=["dividend", "split"]).assign(adj_close=bp.read_bars(bars).close)


FORMS = {"events": lambda bars: bars, "adjusted close": with_adjusted_close, "adjusted bars": bp.read_bars}


@functools.cache
def agent():
    return bp.Agent(bp.Rule(RULE), bp.Market(fee=0.001, lot=1, stop_loss=0.01)).fit(TRADED)


@functools.cache
def expected():
    result = agent().backtest(*bp.split(bp.read_bars(TRADED), test=TRADED.index[HISTORY])[::-1])
    assert result.units.iloc[[*np.array([*DIVIDENDS, *SPLITS]) - HISTORY - 1]].ne(0).sum().item() > 3
    return np.column_stack([result.frame.target, result.frame.equity, result.units])


def figures(trader, bar):
    return trader.step(bar), trader.equity, trader.held


def of_answers(answers):
    return [[x["target"], x["equity"], x["held"]] for x in answers]


@pytest.mark.parametrize("form", FORMS)
def test_a_trader_decides_as_a_backtest_does_and_holds_real_units(form, tmp_path):
    bars, found = FORMS[form](TRADED), []
    trader = agent().live(journal=tmp_path / "journal").warm_up(bars[:HISTORY])
    for bar in bars[HISTORY:].itertuples():
        with silence():
            found.append(figures(trader, bar))
        trader.save(tmp_path / "state")
        trader = agent().live(tmp_path / "state", journal=tmp_path / "journal")
    np.testing.assert_allclose(found, expected(), rtol=1e-9)
    assert replay_journal(agent()._state.strategy, agent().market, tmp_path / "journal").divergences == []


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stride", [1, 4])
def test_so_it_does_on_downloads_that_are_each_adjusted_anew(form, stride):
    trader, found = agent().live().warm_up(FORMS[form](TRADED[:HISTORY])), []
    for end in range(HISTORY + stride, len(TRADED) + 1, stride):
        with silence():
            found += [figures(trader, bar) for bar in trader.unseen(FORMS[form](TRADED[end - 8 : end])).itertuples()]
    np.testing.assert_allclose(found, expected(), rtol=1e-9)


@pytest.mark.parametrize(("form", "overlap"), [("events", 0), ("events", 3), ("adjusted close", 3)])
@pytest.mark.parametrize("piped", [False, True])
def test_so_does_the_command(predict, form, overlap, piped):
    predict(*STATE, "--history", FORMS[form](TRADED[:HISTORY]), agent=agent)
    answers = []
    for start, end in [(10, 14), (14, 27), (27, 34), (34, 50)]:
        bars = FORMS[form](TRADED[start - overlap : end])
        _, new, said = predict(*[bars][piped:], *STATE, "--adjusted", stdin=bars if piped else "", agent=agent)
        answers += new
        assert said == ""
    np.testing.assert_allclose(of_answers(answers), expected(), rtol=1e-9)


def as_yahoo(bars):
    """With the history restated for every event so far, beside columns that name them."""
    adjusted = bp.read_bars(bars)
    return adjusted.iloc[:, :5].assign(
        **{"Dividends": bars.dividend * adjusted.close / bars.close, "Stock Splits": bars.split}
    )


def test_a_history_that_is_restated_for_an_event_which_a_new_bar_names_needs_no_flag():
    trader, found = agent().live().warm_up(as_yahoo(TRADED[:HISTORY])), []
    for end in range(HISTORY + 1, len(TRADED) + 1):
        with silence():
            found += [figures(trader, bar) for bar in trader.unseen(as_yahoo(TRADED[end - 8 : end])).itertuples()]
    np.testing.assert_allclose(found, expected(), rtol=1e-9)


def test_nor_does_it_in_a_file_whose_reader_drops_the_split_that_its_prices_do_not_show(predict):
    predict(TRADED[HISTORY:27], *STATE, "--adjusted", "--history", TRADED[:HISTORY], agent=agent)
    restated = pd.concat([scaled(TRADED[23:27], 0.25), TRADED[27:30]])
    _, answers, said = predict(restated, *STATE, "--adjusted", agent=agent)
    np.testing.assert_allclose(of_answers(answers), expected()[17:20], rtol=1e-9, err_msg=said)


def test_so_does_the_export(tmp_path):
    agent().export(tmp_path / "model")
    model, found = tf.saved_model.load(tmp_path / "model"), []
    columns = [name.decode() for name in model.columns.numpy()]
    assert columns[5:] == ["raw_close", "dividend", "split"]
    times, bars = epoch_seconds(TRADED.index), TRADED.reindex(columns=columns).to_numpy()[:, None]
    state = model.begin(times[:HISTORY], bars[:HISTORY])["state"]
    for time, table in zip(times[HISTORY:], bars[HISTORY:], strict=True):
        out = model.step(time, table, state)
        state = out["state"]
        found.append([out[name][0] for name in ("target", "equity", "held")])
    np.testing.assert_allclose(found, expected(), rtol=1e-9)
    with pytest.raises(tf.errors.InvalidArgumentError, match="must have the columns open, high, low, close, volume"):
        model.step(time + 3600, table[:, :4], state)


@functools.cache
def holder():
    return bp.Agent(bp.Rule("1"), bp.Market(fee=0))


@pytest.mark.parametrize("missed", [0, 1])
@pytest.mark.parametrize(
    ("close", "event", "units", "held"),
    [
        (98, {"dividend": 2}, 10, 10),
        (25, {"split": 4}, 40, 40),
        (25, {"split": 4}, 10, 40),
        (80, {"split": 1.25}, 12, 12),
    ],
    ids=["paid in cash", "split", "broker is late", "odd unit paid in cash"],
)
def test_an_event_orders_nothing_of_a_real_account(close, event, units, held, missed):
    trader, times = holder().live(), TRADED.index
    trader.step({"time": times[0], "close": 100}, units=0, equity=1000)
    trader.step({"time": times[1], "close": 100}, units=10, equity=1000)
    with silence():
        if missed:
            trader.step({"time": times[2], "close": close} | event)
        trader.step({"time": times[2 + missed], "close": close} | ({} if missed else event), units=units, equity=1000)
    assert (trader.order, trader.held) == (0, held)


def test_a_split_that_was_doubted_can_be_named_on_the_next_bar():
    trader, times = holder().live(), TRADED.index
    trader.step({"time": times[0], "close": 100})
    trader.step({"time": times[1], "close": 100})
    with pytest.warns(bp.BtprepWarning, match="name it in a column split"):
        trader.step({"time": times[2], "close": 25})
    trader.step({"time": times[3], "close": 25, "split": 4})
    assert (trader.equity, trader.held, trader.order) == (100_000, 4000, 0)


def test_an_agent_that_takes_over_has_its_own_scale_and_the_same_account():
    old = agent().live().warm_up(TRADED[:HISTORY])
    for bar in TRADED[HISTORY:30].itertuples():
        old.step(bar)
    heir = agent().live(take_over=old).warm_up(TRADED[15:30])
    np.testing.assert_allclose([figures(heir, bar) for bar in TRADED[30:].itertuples()], expected()[20:], rtol=1e-9)


def raw_future(seed, level, fx):
    bars = scaled(hourly(60, seed=seed), level).assign(fx=fx * (1 + 0.01 * np.sin(np.arange(60))))
    rolls = np.arange(60) // (11 + seed)
    return scaled(bars, 1.03**rolls).assign(contract=202300.0 + rolls)


@pytest.mark.parametrize("form", ["events", "adjusted bars"])
def test_futures_roll_and_change_currency_as_in_a_backtest(form):
    bars = {"a": raw_future(1, 1, 1.1), "b": raw_future(2, 30, 0.007).drop(TRADED.index[[20, 26]])}
    futures = _futures()
    result, trader = futures.backtest(bars), futures.live(symbols=["a", "b"])
    found = {}
    for row in rows_of({symbol: FORMS[form](x) for symbol, x in bars.items()}):
        trader.step(row)
        found[trader.time] = [trader.equity, *trader.held.values()]
    found = np.array([found[time] for time in result.frame.index])
    np.testing.assert_allclose(found, np.column_stack([result.frame.equity, result.units]), rtol=1e-9)
    assert (found[:, 1:] % 1 == 0).all()
    assert result.costs["roll"].sum() > 0


@functools.cache
def _futures():
    terms = {"multiplier": {"a": 50, "b": 100}, "unit_fee": {"a": 2, "b": 300}, "fx": "fx"}
    return bp.Agent(bp.Rule(RULE), bp.Market(portfolio=True, fee=0, lot=1, **terms))


def test_a_bad_rate_of_exchange_is_refused_with_its_symbol():
    bars = {"a": raw_future(1, 1, 1.1).iloc[0], "b": raw_future(2, 30, -1).iloc[0]}
    with pytest.raises(bp.DataError, match="The fx of b is -1, but must be positive"):
        _futures().live(symbols=["a", "b"]).step(bars)
