"""Symbols that join and leave a running trader."""

import functools

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from btprep.live.replaying import replay_journal
from tests.helpers import small_agent, small_policy
from tests.live.agents import restless, rows_of
from tests.live.feeds import RULE, hourly, silence

STATE = "--state", "state", "--skip-seen"
BARS = {symbol: hourly(60, seed=seed) for seed, symbol in enumerate("abc")}
TIMES, JOINS = BARS["a"].index, 30


def part(symbols, rows):
    return {symbol: BARS[symbol][rows] for symbol in symbols}


def long_table(bars):
    return pd.concat(bars, names=["symbol"]).swaplevel().sort_index()


@functools.cache
def portfolio():
    return bp.Agent(bp.Rule(RULE), bp.Market(portfolio=True, fee=0.001))


def running(agent, symbols, **options):
    trader = agent.live(**options).warm_up(part(symbols, np.s_[:10]))
    for row in rows_of(part(symbols, np.s_[10:JOINS])):
        trader.step(row)
    return trader


def test_a_symbol_that_is_added_trades_as_one_that_enters_the_universe(tmp_path):
    trader = running(portfolio(), "ab", journal=tmp_path / "journal").add("c", BARS["c"])
    trader.save(tmp_path / "state")
    trader = portfolio().live(tmp_path / "state", symbols=["a", "b"], journal=tmp_path / "journal")
    with silence():
        found = [[*trader.step(row).values(), trader.equity] for row in rows_of(part("abc", np.s_[JOINS:]))]
    listed = {
        symbol: x.assign(member=1.0 * ((symbol != "c") | (x.index >= TIMES[JOINS]))) for symbol, x in BARS.items()
    }
    market = bp.Market(portfolio=True, fee=0.001, universe="member")
    frame = bp.Agent(bp.Rule(RULE), market).backtest(*bp.split(listed, test=TIMES[10])[::-1]).frame
    np.testing.assert_allclose(found, frame[["target_a", "target_b", "target_c", "equity"]][-30:], rtol=1e-9)
    assert replay_journal(portfolio()._state.strategy, portfolio().market, tmp_path / "journal").times[-1] == TIMES[-1]


@pytest.mark.parametrize("held", [{}, pytest.param({"portfolio": True}, marks=pytest.mark.slow)], ids=["each", "one"])
def test_a_policy_that_reads_another_symbol_warms_the_new_one_up_as_if_it_had_been_there(held):
    policy = small_policy(features=["zscore(diff(log(close)), 4)", "zscore(close / a.close, 4)"])
    with pytest.warns(bp.BtprepWarning, match="is 0 on all"):
        agent = restless(small_agent(policy, market=bp.Market(**held)), BARS)
    whole = agent.live().warm_up(part("abc", np.s_[:JOINS]))
    grown = agent.live().warm_up(part("ab", np.s_[:JOINS]))
    with pytest.raises(bp.DataError, match="The features read a, so c cannot warm up"):
        grown.add("c", BARS["c"])
    grown.add("c", part("ac", np.s_[:]))
    for row in rows_of(part("abc", np.s_[JOINS:])):
        assert (grown.step(row), grown.wanted) == (whole.step(row), whole.wanted)
    assert any(whole.wanted.values())


def test_a_symbol_that_is_removed_is_sold_at_its_last_close_and_the_others_take_its_room(tmp_path):
    trader = running(portfolio(), "abc", journal=tmp_path / "journal")
    held, rows = trader.held["c"] + trader.order["c"], rows_of(part("abc", np.s_[JOINS:]))
    trader.remove("c").save(tmp_path / "state")
    trader = portfolio().live(tmp_path / "state", journal=tmp_path / "journal")
    targets = trader.step(rows[0])
    assert (trader.order["c"], trader.held["c"], targets["c"]) == (-held, 0, 0) != (0, 0, 0)
    found = [[*trader.step(row).values(), trader.equity] for row in rows[1:]]
    assert list(trader.held) == list(trader.order) == ["a", "b"]

    # A backtest delists it only after 45 days with no bar, so the others' later bars are moved on.
    later = {symbol: x.set_axis(TIMES + pd.Timedelta(days=50) * (np.arange(60) // JOINS)) for symbol, x in BARS.items()}
    frame = portfolio().backtest(*bp.split(later | {"c": BARS["c"][:JOINS]}, test=TIMES[10])[::-1]).frame
    np.testing.assert_allclose(found, frame[["target_a", "target_b", "equity"]][-29:], rtol=1e-9)
    assert replay_journal(portfolio()._state.strategy, portfolio().market, tmp_path / "journal").divergences == []


def test_a_real_account_is_told_once_to_sell_a_removed_symbol_which_may_then_come_back():
    trader, rows = running(portfolio(), "abc"), rows_of(part("abc", np.s_[JOINS:]))
    trader.step(rows[0], units={"a": 0, "b": 0, "c": 7}, equity=3000)
    units, orders = trader.wanted, []
    trader.step(rows[1], units=units, equity=3000)
    units = trader.wanted
    trader.remove("c")
    for row in rows[2:4]:
        trader.step(row, units=units, equity=3000)
        orders.append(trader.order["c"])
    assert orders == [-units["c"], 0] != [0, 0]
    assert "c" not in trader.step(rows[4], units={"a": 0, "b": 0}, equity=3000)
    targets = trader.add("c", BARS["c"]).step(rows[5], units=dict.fromkeys("abc", 0), equity=3000)
    assert targets["c"] == portfolio().backtest(BARS).frame.target_c.loc[TIMES[JOINS + 5]]


def test_the_command_adds_and_removes_and_is_safe_to_repeat(predict):
    def run(symbols, rows, *flags):
        status, answers, said = predict(long_table(part(symbols, rows)), *STATE, *flags, agent=portfolio)
        assert status == 0, said
        return answers

    run("ab", np.s_[:JOINS])
    assert "--add" in predict(long_table(BARS), *STATE, agent=portfolio)[2]
    first, *_ = run("abc", np.s_[:35], "--add", "c", "--remove", "a")
    assert (first["wanted"]["a"], abs(first["target"]["c"]), first["time"]) == (0, 0.5, TIMES[JOINS].isoformat())
    assert [list(x["order"]) for x in run("abc", np.s_[:37], "--add", "c", "--remove", "a")] == [["b", "c"]] * 2
    piped = predict(*STATE, stdin=long_table(part("bc", np.s_[37:40])), agent=portfolio)[1]
    assert len(piped) == 3
    assert "both name a" in predict(*STATE, "--add", "a", "--remove", "a", agent=portfolio)[2]


def test_a_change_that_makes_no_sense_is_refused():
    trader = running(portfolio(), "ab")
    for change, message in (
        (lambda: trader.add("a"), "trades 'a' already"),
        (lambda: trader.remove("z"), "does not trade 'z'"),
        (lambda: portfolio().live().add("a"), "Warm it up first"),
    ):
        with pytest.raises(bp.ConfigError, match=message):
            change()
    priced = bp.Agent(bp.Rule(RULE), bp.Market(portfolio=True, multiplier={"a": 5, "b": 5}))
    with pytest.raises(bp.DataError, match="multiplier is given by symbol, but not for 'c'"):
        priced.live().warm_up(part("ab", np.s_[:10])).add("c", BARS["c"])


def test_a_collapse_that_comes_with_a_delisting_is_believed():
    trader = running(portfolio(), "ab")
    row = rows_of(part("ab", np.s_[JOINS:]))[0]
    with silence():
        trader.step(row | {"b": {"time": TIMES[JOINS], "close": 1.0, "delisting_return": -0.5}})
    assert (trader.held["b"], trader.wanted["b"], trader.order["b"]) == (0, 0, 0)
