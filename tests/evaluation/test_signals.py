import numpy as np
import pandas as pd
import pytest
from arch.covariance.kernel import Bartlett
from matplotlib import pyplot
from scipy.stats import spearmanr

import btprep as bp

WHOLE, EXPECTED = bp.synthetic.relative_value(120, assets=12, strength=0.3)
BARS = WHOLE | {"s0": WHOLE["s0"][:70], "s1": WHOLE["s1"].drop(EXPECTED.index[[30, 90]])}
SIGNAL = EXPECTED[5:]


def long_table(horizon):
    """A row for each asset at each time, made one at a time."""
    rows, times = [], EXPECTED.index
    for row, time in enumerate(times[5:], 5):
        for symbol, bars in BARS.items():
            if time in bars.index:
                later = np.nan
                if row + 1 + horizon < len(times) and times[row + 1] in bars.index:
                    end = times[row + 1 + horizon]
                    later = bars.open.get(end, bars.close.asof(end)) / bars.open[times[row + 1]] - 1
                rows.append((time, symbol, SIGNAL[symbol][time], later))
    table = pd.DataFrame(rows, columns=["time", "symbol", "signal", "later"])
    return table.assign(quantile=table.groupby("time").signal.transform(lambda x: pd.qcut(x, 3, labels=False) + 1))


@pytest.mark.parametrize("horizon", [1, 4])
def test_the_figures_equal_those_made_one_time_at_a_time(horizon):
    found, table = bp.judge_signal(SIGNAL, BARS, horizons=[4, 1], quantiles=3), long_table(horizon)
    known = table.dropna()
    correlations = known.groupby("time").apply(lambda x: spearmanr(x.signal, x.later).statistic)
    np.testing.assert_allclose(found.correlations[horizon].dropna(), correlations, atol=1e-12)
    error = np.sqrt(Bartlett(correlations.to_numpy(), 2 * (horizon - 1)).cov.long_run.item() / len(correlations))
    assert found.table()[horizon]["ic_t"] == pytest.approx(correlations.mean() / error)

    excess = known.later - known.groupby("time").later.transform("mean")
    returns = excess.groupby([known["quantile"], known.time]).mean().groupby("quantile").mean()
    np.testing.assert_allclose(found.returns[horizon], returns, atol=1e-12)
    assert found.table()[horizon]["spread"] == pytest.approx(returns[3] - returns[1])

    for quantile, rows in table.groupby("quantile"):
        held = rows.groupby("time").symbol.agg(set).tolist()
        new = [len(now - then) / len(now) for then, now in zip(held, held[horizon:], strict=False)]
        assert found.turnover[horizon][quantile] == pytest.approx(np.mean(new))
    ranks = table.pivot(index="time", columns="symbol", values="signal").rank(axis=1)
    assert found.autocorrelation[horizon] == pytest.approx(ranks.corrwith(ranks.shift(horizon), axis=1).mean())


def test_an_expression_is_judged_as_its_table_is_and_a_planted_edge_shows():
    closes = pd.DataFrame({symbol: x.close for symbol, x in WHOLE.items()})
    found = bp.judge_signal("-returns(close, 5)", WHOLE)
    pd.testing.assert_frame_equal(found.table(), bp.judge_signal(-closes.pct_change(5), WHOLE).table())
    assert found.table()[1]["ic_t"] > 3
    assert "top_turnover" in repr(found)
    figure = found.plot()
    assert [bar.get_height() for bar in figure.axes[1].patches] == found.returns.T.to_numpy().ravel().tolist()
    pyplot.close(figure)


def test_a_return_that_is_over_before_the_next_open_earns_nothing():
    gapping = {symbol: x.assign(open=x.close) for symbol, x in WHOLE.items()}
    tomorrow = pd.DataFrame({symbol: x.close.pct_change().shift(-1) for symbol, x in WHOLE.items()})
    seen, missed = (bp.judge_signal(tomorrow, bars, horizons=[1]).table()[1]["ic"] for bars in (WHOLE, gapping))
    assert seen == pytest.approx(1)
    assert abs(missed) < 0.2


@pytest.mark.parametrize(
    ("signal", "bars", "options", "message"),
    [
        ("close", BARS["s2"], {}, "needs several"),
        ("sma(close, [2, 3])", BARS, {}, "gives 2 channels"),
        (SIGNAL, BARS, {"quantiles": 13}, "the most is 12"),
        (SIGNAL, BARS, {"quantiles": 1}, "quantiles is 1"),
        (SIGNAL, BARS, {"horizons": [0]}, "horizons is"),
        (SIGNAL, BARS, {"horizons": [500]}, "No signal has 501 bars"),
        (SIGNAL.s2, BARS, {}, "a column for each symbol"),
        (SIGNAL.rename(columns={"s2": "S22"}), BARS, {}, "which the bars lack"),
        (SIGNAL.shift(1, "h"), BARS, {}, "no bar's"),
        (SIGNAL.astype(str), BARS, {}, "must hold numbers"),
        (SIGNAL, BARS | {"s3": BARS["s3"].shift(6, "h")}, {}, "opens during"),
    ],
)
def test_bad_input_is_refused(signal, bars, options, message):
    with pytest.raises(bp.BtprepError, match=message):
        bp.judge_signal(signal, bars, **options)


def test_a_daily_signal_in_a_zone_is_matched_by_its_local_dates():
    days = pd.date_range("2024-01-01", periods=len(EXPECTED), tz="America/New_York")
    bars = {symbol: x.set_axis(days) for symbol, x in WHOLE.items()}
    found = bp.judge_signal(EXPECTED.set_axis(days), bars).table()
    pd.testing.assert_frame_equal(found, bp.judge_signal(EXPECTED, WHOLE).table())


@pytest.mark.parametrize("universe", ["member", "member > 0"])
@pytest.mark.parametrize("as_expression", [False, True])
def test_assets_outside_the_universe_are_left_out_of_the_ranks_and_of_cross_sections(universe, as_expression):
    inside = pd.DataFrame(np.random.default_rng(0).random(EXPECTED.shape) < 0.7, EXPECTED.index, EXPECTED.columns)
    bars = {symbol: x.assign(member=1.0 * inside[symbol], x=EXPECTED[symbol]) for symbol, x in WHOLE.items()}
    members_only = EXPECTED.where(inside)
    expected = bp.judge_signal(members_only.sub(members_only.mean(axis=1), axis=0).abs(), bars, quantiles=3)
    table = EXPECTED.sub(members_only.mean(axis=1), axis=0).abs()
    found = bp.judge_signal("abs(cs_zscore(x))" if as_expression else table, bars, quantiles=3, universe=universe)
    pd.testing.assert_frame_equal(found.table(), expected.table())
