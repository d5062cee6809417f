import json

import numpy as np
import pandas as pd
import pytest
from arch.data import nasdaq, sp500, vix

import btprep as bp
from btprep.data.instruments import as_instruments
from btprep.evaluation import look_ahead
from btprep.evaluation.look_ahead import LeakDetector, refuse_leaking_columns
from btprep.evaluation.result import stitch

HOURS = bp.synthetic.nothing(3000).bars
MARKET = bp.Market()


def of_its_period(bars, period, column="close", how="last"):
    """A longer bar's value, merged into the shorter bars that it is made of."""
    return bars[column].groupby(bars.index.floor(period)).transform(how)


def leak_in(bars, values):
    return LeakDetector([bars.assign(x=values)]).in_column("x")


def later_return(bars, horizon):
    return bars.close.pct_change(horizon).shift(-horizon)


LEAKS = {
    "the next return": lambda x: later_return(x, 1),
    "its sign": lambda x: later_return(x, 1) > 0,
    "the sign of ten": lambda x: later_return(x, 10) > 0,
    "the return over fifty": lambda x: later_return(x, 50),
    "a noisy label": lambda x: later_return(x, 1) + np.random.default_rng(0).normal(0, 0.005, len(x)),
    "a label on one bar in twenty": lambda x: later_return(x, 1).where(np.arange(len(x)) % 20 == 0),
    "the next close": lambda x: x.close.shift(-1),
    "the next close, as a logarithm": lambda x: np.log(x.close.shift(-1)),
    "a centred mean": lambda x: x.close.rolling(21, center=True).mean(),
    "the day's close": lambda x: of_its_period(x, "1D"),
    "the day's high": lambda x: of_its_period(x, "1D", "high", "max"),
    "the day's return": lambda x: of_its_period(x, "1D") / of_its_period(x, "1D", "open", "first") - 1,
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_column_that_holds_the_future_is_found_until_it_is_shifted(name):
    values = LEAKS[name](HOURS).astype(float)
    assert leak_in(HOURS, values)
    assert not leak_in(HOURS, values.shift(50))


def test_a_days_close_is_found_among_its_minutes():
    bars = bp.synthetic.random_walk(60 * 1440)
    assert leak_in(bars, of_its_period(bars, "1D"))
    assert not leak_in(bars, of_its_period(bars, "1D").shift(1440))


@pytest.mark.parametrize(
    "bars",
    [
        bp.synthetic.sine(3000),
        bp.synthetic.sine(3000, period=20),
        bp.synthetic.autocorrelated(5000, correlation=0.9),
        bp.synthetic.autocorrelated(5000, correlation=-0.7),
        bp.synthetic.ornstein_uhlenbeck(20_000, half_life=5),
        bp.synthetic.regime_switching(20_000),
    ],
)
def test_a_strong_edge_in_the_prices_themselves_is_no_leak(bars):
    close = bars.close
    signals = [
        np.sign(close.diff()),
        close.diff(5),
        close.rolling(30).mean(),
        np.sign(close.expanding().mean() - close),
    ]
    assert not any(leak_in(bars, x) for x in signals)


def test_a_leak_is_found_on_top_of_a_strong_edge():
    bars = bp.synthetic.autocorrelated(3000, correlation=0.6)
    assert leak_in(bars, 1.0 * (later_return(bars, 1) > 0))


@pytest.mark.parametrize("name", ["trend", "reversal", "factor", "regime", "zigzag", "order_flow", "relative_value"])
def test_no_planted_edge_is_a_leak(name):
    bars, expected = getattr(bp.synthetic, name)(20_000)
    instruments = as_instruments(bars)
    refuse_leaking_columns(MARKET, instruments, list(next(iter(instruments.values()))))
    assert not LeakDetector(list(instruments.values())).in_targets(expected.to_numpy().T.ravel())


def test_luck_is_not_taken_for_a_leak_in_hundreds_of_slow_and_fast_columns():
    rng = np.random.default_rng(0)
    for count in [20, 50, 200, 1000]:
        for seed in range(40):
            bars = bp.synthetic.random_walk(count, seed=seed)
            noise = rng.normal(size=count)
            assert not any(leak_in(bars, x) for x in (noise, 100 + noise.cumsum(), bars.close.shift(3)))


def test_real_indicators_are_no_leak():
    bars = bp.read_bars(sp500.load())
    others = vix.load()["vix"], nasdaq.load()["Close"], bars.close.rolling(200).mean(), bars.close.shift(250)
    assert not any(leak_in(bars, x.reindex(bars.index)) for x in others)


def test_a_monthly_choice_of_the_next_winners_is_found_among_many_assets():
    frames = [bp.synthetic.random_walk(1200, seed=seed) for seed in range(60)]
    later = pd.concat([later_return(x, 20) for x in frames], axis=1).iloc[::20]
    chosen = 1.0 * (later.rank(axis=1, ascending=False) <= 2)
    found = [
        LeakDetector(frames).in_targets(x.reindex(frames[0].index).ffill().to_numpy().T.ravel())
        for x in (chosen, chosen.shift())
    ]
    assert (found[0].horizon, found[1]) == (16, None)


def test_training_bars_are_refused_by_the_name_of_the_column_unless_it_is_trusted():
    bars = {
        "a": HOURS.assign(next_move=later_return(HOURS, 1), noise=1.0),
        "b": bp.synthetic.nothing(3000, seed=1).bars,
    }
    market = bp.Market(symbols="a")
    with pytest.raises(bp.DataError, match=r"The column 'next_move' .* the next bar.*trusted = \['next_move'\]"):
        refuse_leaking_columns(market, bars, ["close", "noise", "next_move"])
    refuse_leaking_columns(market, bars, ["close", "noise", "b.close"])
    refuse_leaking_columns(bp.Market(symbols="a", trusted="Next Move"), bars, ["next_move"])
    with pytest.raises(bp.DataError, match=r"'a\.next_move'"):
        refuse_leaking_columns(bp.Market(symbols="c"), bars | {"c": HOURS}, ["a.next_move"])


@pytest.mark.filterwarnings("ignore:tradable is")
@pytest.mark.parametrize(
    ("text", "leaks"),
    [
        ("close > sma(close, 200)", True),
        ("high > lag(high, 1) and low > lag(low, 1)", True),
        ("atr(14) > 0.5", True),
        ("volume > 0 and high > low", False),
        ("lag(close, 1) > 5 and open > 5", False),
        (None, False),
    ],
)
def test_tradable_looks_ahead_if_it_reads_the_prices_of_the_bar_that_fills(text, leaks):
    assert bool(list(look_ahead.in_tradable(bp.Market(tradable=text)))) == leaks
    assert not list(look_ahead.in_tradable(bp.Market(tradable=text, trusted="tradable")))


def test_unshifted_targets_are_never_an_edge_unless_they_are_trusted():
    label = np.sign(later_return(HOURS, 1))
    with pytest.warns(bp.BtprepWarning, match="may look ahead"):
        result = bp.backtest(label, HOURS)
    summary = json.loads(json.dumps(result.summary()))["verdict"]
    assert (summary["finding"], summary["edge"]) == ("look_ahead", False)
    assert summary["sentence"].startswith("Not a fair test")
    assert all(summary["look_ahead"][0] in text for text in (summary["sentence"], repr(result)))
    trusted = bp.backtest(label, HOURS, bp.Market(trusted="targets")).verdict()
    assert trusted.edge
    assert "trusts 'targets'" in str(trusted)


def test_targets_that_follow_a_sine_are_an_edge():
    sine = bp.synthetic.sine(1000)
    assert bp.backtest(np.sign(sine.close.diff()), sine).verdict().edge


def test_only_the_column_of_targets_that_leaks_is_blamed_and_all_count_as_trials():
    targets = pd.DataFrame({"honest": np.sign(HOURS.close.diff()), "leaky": np.sign(later_return(HOURS, 1))})
    with pytest.warns(bp.BtprepWarning, match="'leaky'"):
        honest, leaky = bp.backtest(targets, HOURS).values()
    assert (honest.look_ahead, leaky.verdict().finding) == ((), "look_ahead")
    assert (honest.verdict().trials, honest.summary()["verdict"]["trials"], honest.verdict(trials=1).trials) == (
        2,
        2,
        1,
    )


def test_a_rule_on_the_days_close_looks_ahead_and_stays_so_when_stitched():
    bars = HOURS.assign(day=of_its_period(HOURS, "1D"))
    agent = bp.Agent(bp.Rule("sign(day - close)"))
    leaky, honest = agent.backtest(bars[:1500]), agent.backtest(bars.assign(day=bars.day.shift(24))[1500:])
    assert leaky.total_return > 1
    assert (leaky.verdict().finding, honest.look_ahead) == ("look_ahead", ())
    assert "The column 'day'" in str(stitch([leaky, honest]).verdict())


def test_columns_that_leak_only_together_are_found_by_the_targets_made_from_them():
    key = np.random.default_rng(0).choice([-1.0, 1.0], len(HOURS))
    bars = HOURS.assign(a=key, b=key * np.sign(later_return(HOURS, 1).fillna(0)))
    assert "The targets, made from 'a', 'b', have" in str(bp.Agent(bp.Rule("a * b")).backtest(bars).verdict())


@pytest.mark.filterwarnings("ignore:tradable is")
def test_a_filter_on_prices_in_tradable_is_the_finding():
    result = bp.backtest(np.sign(HOURS.close.diff()), HOURS, bp.Market(tradable="close > open"))
    assert result.verdict().finding == "look_ahead"


def test_the_targets_of_one_asset_among_many_are_found_to_leak():
    frames = [bp.synthetic.random_walk(300, seed=seed) for seed in range(100)]
    honest = [np.sign(x.close.diff(5)) for x in frames]
    assert not LeakDetector(frames).in_targets(np.concatenate(honest))
    assert LeakDetector(frames).in_targets(np.concatenate([*honest[:-1], np.sign(later_return(frames[-1], 1))]))
