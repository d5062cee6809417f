import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from btprep.live.model import CHUNK
from btprep.live.step import _compiled
from tests.helpers import run_python, small_agent
from tests.live.agents import (
    DAILY,
    STOCKS,
    across_a_restart,
    assert_same,
    backtested,
    rows_of,
    several,
    single,
    stepped,
)

SAMPLES = Path(__file__).parents[1] / "samples"
HISTORY, LATER = DAILY[:100], DAILY[100:]
NEXT = {"time": LATER.index[0], **LATER.iloc[0]}
SLOW = [pytest.param(holding, marks=pytest.mark.slow) for holding in ("pair", "weights", "each")]


@pytest.fixture
def trader():
    return single().live().warm_up(HISTORY)


@pytest.fixture
def holding(trader):
    """A trader with a position, and the bars that are left."""
    for count, bar in enumerate(LATER.itertuples(), 1):
        if trader.step(bar) and trader.held == trader.wanted:
            return trader, LATER[count:]
    raise AssertionError("it never held one")


def state_of(trader):
    saved = trader._saved()
    return saved.header, [x.tobytes() for x in tf.nest.flatten((saved.state, saved.recent))]


def test_across_a_restart_it_makes_the_decisions_of_a_backtest(tmp_path):
    assert_same(across_a_restart(single(), DAILY, tmp_path / "state"), backtested(single(), DAILY))


@pytest.mark.parametrize("kind", ["portfolio", *SLOW])
def test_so_it_does_under_every_rule_with_assets_that_list_late_and_miss_bars(kind, tmp_path):
    agent = several(kind)
    tolerance = 1e-5 if agent.market.continuous else 1e-9
    assert_same(across_a_restart(agent, STOCKS, tmp_path / "state"), backtested(agent, STOCKS), tolerance)


def test_warming_up_is_a_backtests_history_in_any_pieces():
    agent, (history, later) = several("portfolio"), bp.split(STOCKS, test=DAILY.index[90])
    first, second = bp.split(history, test=DAILY.index[30])
    trader = agent.live().warm_up(first).warm_up(second)
    assert_same(stepped(trader, rows_of(later)), backtested(agent, later, history))


def test_a_history_longer_than_a_chunk_is_taken_whole():
    bars = bp.synthetic.autocorrelated(CHUNK + 300).assign(volume=lambda x: x.close)
    bars.index = pd.date_range("2000-01-01", periods=len(bars))
    history, later = bars[: CHUNK + 3], bars[CHUNK + 3 :]
    assert_same(stepped(single().live().warm_up(history), rows_of(later)), backtested(single(), later, history))


def test_single_steps_and_the_compiled_loop_take_a_history_alike_and_refuse_the_same_bar(monkeypatch):
    history, states, refusals = DAILY[:60], [], []
    for shortest in (0, 100):
        monkeypatch.setattr("btprep.live.step.SHORT_HISTORY", shortest)
        states.append(single().live().warm_up(history)._stepper.packed)
        with pytest.raises(bp.DataError, match=f"{history.index[40].isoformat()} is refused") as refusal:
            single().live().warm_up(history.assign(volume=history.volume.mask(history.index == history.index[40], 0)))
        refusals.append(str(refusal.value))
    np.testing.assert_allclose(*states, rtol=1e-9, atol=1e-12)
    assert refusals[0] == refusals[1]


def test_a_bar_may_come_in_any_usual_form():
    row = LATER.iloc[0]
    vendors = {"Date": row.name.isoformat(), "o": row.open, "High": str(row.high), "Low": row.low, "Last": row.close}
    states = []
    for bar in (
        NEXT,
        row,
        LATER[:1],
        next(LATER.assign(day=3).itertuples()),
        vendors | {"Vol": row.volume, "note": "text", "Adj Close": row.adj_close, "raw_close": row.raw_close},
    ):
        (trader := single().live().warm_up(HISTORY)).step(bar)
        states.append(state_of(trader))
    assert all(state == states[0] for state in states)


@pytest.mark.parametrize(
    ("bar", "message"),
    [
        (HISTORY.iloc[-1], "seen already"),
        (HISTORY.iloc[5], "is before the last"),
        (NEXT | {"close": np.nan}, "close is blank"),
        (NEXT | {"open": np.nan}, "open is -?nan"),
        (NEXT | {"high": np.inf}, "high is inf"),
        (NEXT | {"low": -1}, "low is -1, but a price must be a positive"),
        (NEXT | {"high": 1}, "below the bar's low"),
        (NEXT | {"volume": None}, "volume is -?nan"),
        (NEXT | {"volume": 0}, r"feature 'zscore\(log\(volume\), 4\)' is -?nan"),
        (NEXT | {"close": "1,5"}, "'1,5', but must be a number"),
        (NEXT | {"time": "03/04/2030"}, "ISO text"),
        (NEXT | {"time": 1_900_000_000}, "epoch seconds"),
        (NEXT | {"time": pd.NaT}, "must be a datetime"),
        (NEXT | {"split": -2}, "split is -2"),
        (NEXT | {"dividend": 1e6, "raw_close": None, "adj_close": None}, "dividend is 1000000, which is more than"),
        ({"time": NEXT["time"], "close": 5}, "reads the column 'volume'"),
        (LATER, "go to warm_up"),
        ({"spx": NEXT}, "without a symbol"),
    ],
)
def test_a_bad_bar_is_refused_and_changes_nothing(trader, bar, message):
    before = state_of(trader)
    with pytest.raises(bp.DataError, match=message):
        trader.step(bar)
    assert state_of(trader) == before
    assert trader.step(NEXT) is not None


def test_bad_history_is_refused_whole(trader):
    before, spoilt = state_of(trader), LATER.assign(volume=LATER.volume.mask(LATER.index == LATER.index[50], 0))
    with pytest.raises(bp.DataError, match=f"{LATER.index[50].isoformat()} is refused. The feature"):
        trader.warm_up(spoilt)
    with pytest.raises(bp.DataError, match="seen already"):
        trader.warm_up(DAILY[99:])
    assert state_of(trader) == before


@pytest.mark.parametrize(
    ("bars", "message"),
    [
        ({"spx": NEXT | {"width": np.nan, "bp": 1}}, "spread of spx is -?nan"),
        ({"spx": NEXT | {"width": 1, "bp": 1, "rate": 7}}, "funding of spx is 7"),
        ({"spx": NEXT, "oil": NEXT | {"time": LATER.index[1]}}, "must share a time"),
        ({"spx": None}, "no bar"),
        ({"spx": NEXT, "gold": NEXT}, "no place for 'gold'"),
    ],
)
def test_bad_bars_of_a_portfolio_are_refused(bars, message):
    trader = several("portfolio").live().warm_up({symbol: x[:0] for symbol, x in STOCKS.items()})
    with pytest.raises(bp.DataError, match=message):
        trader.step(bars)


def test_a_portfolios_bars_that_open_during_each_other_get_a_warning():
    agent, offset = several("portfolio"), STOCKS | {"ndx": STOCKS["ndx"].shift(freq="6h")}
    for feed in (agent.live().warm_up, lambda bars: stepped(agent.live(), rows_of(bars))):
        with pytest.warns(bp.BtprepWarning, match="opens during that of"):
            feed(offset)


def test_bars_of_another_size_get_a_warning():
    hourly = DAILY[:40].set_axis(pd.date_range("2024-01-01", periods=40, freq="h"))
    with pytest.warns(bp.BtprepWarning, match="bars of 1 day, but these are 1 hour apart"):
        stepped(single().live(), rows_of(hourly))


def test_a_real_account_that_follows_the_orders_gets_the_same_targets_at_any_size(trader):
    real = single().live().warm_up(HISTORY)
    for bar in LATER.itertuples():
        target = trader.step(bar)
        assert real.step(bar, units=trader.held / 1000, equity=trader.equity / 1000) == target
        assert real.wanted == pytest.approx(trader.wanted / 1000)
    assert not real.halted


def test_a_position_that_was_closed_by_hand_is_chosen_afresh(holding):
    trader, bars = holding
    trader.step(bars.iloc[0], units=trader.held, equity=2000)
    for bar in bars[1:40].itertuples():
        target = trader.step(bar, units=0, equity=2000)
        assert (trader.held, trader.equity) == (0, 2000)
        assert trader.wanted == pytest.approx(target * 2000 / bar.close)


def test_stops_and_ruin_go_by_the_real_account(trader):
    long = {"units": 1, "equity": NEXT["close"], "entry": 2 * NEXT["close"]}
    assert trader.step(NEXT, **long) <= 0
    assert trader._stepper.live.account.barred == 1
    assert (trader.step(LATER.iloc[1], units=1, equity=50), trader.wanted, trader.halted) == (0, 0, True)


@pytest.mark.parametrize("account", [{"units": 1}, {"units": np.nan, "equity": 1}, {"units": {"a": 1}, "equity": 1}])
def test_half_an_account_is_refused(trader, account):
    with pytest.raises(bp.DataError, match="units"):
        trader.step(NEXT, **account)


def test_through_missed_bars_the_account_holds(holding):
    trader, bars = holding
    units, equity, close = trader.held, trader.equity, DAILY.close[trader.time]
    trader.warm_up(bars[:10])
    assert trader.held == units
    assert trader.equity == pytest.approx(equity + units * (bars.close.iloc[9] - close))


def test_another_agent_refuses_the_state_but_can_take_over_the_account(holding, tmp_path):
    (old, bars), agent = holding, single()
    old.save(tmp_path / "state")
    bias = agent.policy.head.bias
    kept = bias.numpy()
    bias.assign(kept + 0.01)  # as more training would
    try:
        with pytest.raises(bp.RunError, match=r"another agent.*take_over"):
            agent.live(tmp_path / "state")
        new = agent.live(take_over=tmp_path / "state")
        assert new.step(DAILY.iloc[0]) is None
        new.warm_up(DAILY[1:].loc[: old.time])
        assert (new.time, new.held, new.equity) == (old.time, old.held, old.equity)
        assert new.step(bars.iloc[0]) is not None
        old.step(bars.iloc[0])
        assert (new.held, new.equity) == (old.held, old.equity)
    finally:
        bias.assign(kept)
    with pytest.raises(bp.RunError, match="trades other symbols"):
        several("pair").live(take_over=several("portfolio").live().warm_up(STOCKS))


def test_a_damaged_or_newer_state_gets_a_clear_error(trader, tmp_path):
    trader.save(path := tmp_path / "state")
    whole = path.read_bytes()
    with np.load(path) as arrays:
        newer = dict(arrays) | {"header": json.dumps(json.loads(arrays["header"].item()) | {"format": 99})}
    for damaged in (b"", whole[:-100], whole[:2000] + b"xx" + whole[2002:], b"time,close\n"):
        path.write_bytes(damaged)
        with pytest.raises(bp.RunError, match="is damaged"):
            single().live(path)
    np.savez(tmp_path / "newer.npz", **newer)
    with pytest.raises(bp.RunError, match="newer btprep"):
        single().live(tmp_path / "newer.npz")
    with pytest.raises(bp.RunError, match="no state file"):
        single().live(tmp_path / "typo")


def test_a_failed_save_leaves_the_old_state(trader, tmp_path, monkeypatch):
    def disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    trader.save(tmp_path / "state")
    trader.step(NEXT)
    monkeypatch.setattr(zipfile.ZipFile, "open", disk_full)
    with pytest.raises(bp.RunError, match="No space"):
        trader.save(tmp_path / "state")
    monkeypatch.undo()
    assert single().live(tmp_path / "state").time == HISTORY.index[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


def test_the_saved_sample_goes_on_where_it_stopped():
    agent, bars = bp.load(SAMPLES / "run-1"), bp.read_bars(SAMPLES / "run-1" / "bars.csv")
    restored, unbroken = agent.live(SAMPLES / "trader-1.state"), agent.live()
    stepped(unbroken, rows_of(bars[:100]))
    states = (trader._stepper.state for trader in (restored, unbroken))
    found, expected = (tf.nest.flatten((x.live._replace(memory=()), x.features, x.strategy)) for x in states)
    np.testing.assert_allclose(*(np.concatenate(x, axis=None) for x in (found, expected)), rtol=1e-5, atol=1e-5)
    assert restored.step(bars.iloc[100]) == unbroken.step(bars.iloc[100]) is not None


def test_an_agent_that_has_seen_no_bars_cannot_go_live():
    with pytest.raises(bp.RunError, match="Call fit"):
        small_agent().live()


def test_a_step_that_xla_cannot_compile_runs_without_it():
    step = _compiled(lambda x: tf.numpy_function(np.square, [x], tf.float64))
    assert [step(np.float64(x)).numpy() for x in (2, 3)] == [4, 9]


def test_the_trader_and_the_command_need_no_tensorflow_and_know_no_strategy():
    code = "import sys, btprep.live.predicting; print(sys.modules.keys() & {'tensorflow', 'btprep.strategies'})"
    assert run_python(code).strip() == "set()"
