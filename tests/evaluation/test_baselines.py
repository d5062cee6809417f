"""Other strategies beside a result, and the page of a result alone. None of it needs TensorFlow."""

import dataclasses

import empyrical
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from scipy import stats

import btprep as bp
from btprep.cli.terminal import describe
from btprep.evaluation.verdict import lead_over
from tests.evaluation.strategies import bars_from, clustered, coin, level, momentum, trade

BARS = bars_from(level(np.random.default_rng(0), 400), gaps=0.3)
FEE, PAIRED = 0.001, ["correlation", "lead", "lead_low", "lead_high"]
MARKUP = '_<b id="ours">$\\oops{$ RSI</b>'


def trend(period, bars=BARS, fee=FEE):
    return trade(bars, np.sign(BARS.close.diff(period)).fillna(0).reindex(bars.index), fee)


FAST, SLOW = trend(5), trend(20)


def test_a_baseline_adds_its_own_figures_and_changes_no_others():
    alone, table = FAST.statistics(), FAST.statistics({"slow": SLOW})
    assert table.loc[alone.index, alone.columns].equals(alone)
    assert table.loc[alone.index, "slow"].equals(SLOW.statistics()["agent"])
    assert list(table.index) == [*alone.index, *PAIRED]
    assert FAST.statistics({}).equals(alone)


def test_the_correlation_and_the_lead_are_those_of_pandas_and_a_paired_t_test():
    found = FAST.statistics({"slow": SLOW})["slow"]
    fast, slow = (x.frame.equity.pct_change().dropna() for x in (FAST, SLOW))
    assert found.correlation == pytest.approx(fast.corr(slow))
    assert found.lead == pytest.approx((1 + FAST.total_return) / (1 + SLOW.total_return) - 1)
    low, high = stats.ttest_rel(np.log1p(fast), np.log1p(slow)).confidence_interval()
    ratio = (np.log1p(found.lead_high) - np.log1p(found.lead_low)) / (len(fast) * (high - low))
    assert 0.99 < ratio < 1.3  # wider only where blocks of bars give the larger error


def test_the_lead_over_flat_is_the_verdicts_return_and_over_itself_is_exactly_nothing():
    table = FAST.statistics({"itself": FAST})
    assert table.loc[PAIRED[1:], "flat"].tolist() == pytest.approx(dataclasses.astuple(FAST.verdict().total_return))
    assert table.loc[PAIRED, "itself"].tolist() == pytest.approx([1, 0, 0, 0])


@pytest.mark.parametrize(("market", "drift"), [(level, 0), (clustered, 0.001)])
def test_the_interval_covers_the_true_lead_95_times_in_100(market, drift):
    """The two share most of their luck. The true lead is a known gift, and the drift on what one holds more of."""
    rng, bars, gift, covered = np.random.default_rng(1), 600, 0.2, []
    for _ in range(500):
        moves = market(rng, bars)
        close = bars_from(moves).close
        shared, more = momentum(rng, close).to_numpy(), coin(rng, close) / 2
        ours, theirs = (np.r_[0, np.cumsum(held[:-1] * moves[1:])] for held in (shared + more, shared))
        lead = lead_over(np.exp(ours + np.linspace(0, gift, bars)), np.exp(theirs))
        if more[:-1].any():
            covered.append(lead.low < np.expm1(gift + drift * more[:-1].sum()) < lead.high)
    print(f"{market.__name__}: {sum(covered)} of {len(covered)}")
    assert 0.93 < np.mean(covered) < 0.985


@pytest.mark.parametrize("late", ["agent", "other"])
def test_a_later_start_cuts_every_column_to_the_shared_bars_and_says_so(late):
    results = {"agent": FAST, "other": SLOW} | {late: trend(10, BARS[50:])}
    with pytest.warns(bp.BtprepWarning, match="the 350 bars that they share, 2001-02-20 to"):
        table = results["agent"].statistics({"other": results["other"]})
    for name, result in results.items():
        returns = result.frame.equity[BARS.index[50] :].pct_change().dropna()
        expected = [empyrical.cum_returns_final(returns), empyrical.max_drawdown(returns)]
        assert table.loc[["total_return", "max_drawdown"], name].tolist() == pytest.approx(expected)
        fills = result.trades[BARS.index[51] :]
        traded = fills["size"].abs() * fills.price / result.frame.equity.shift()
        assert table.loc["turnover", name] == pytest.approx(traded.sum() * 365.25 / 349)


@pytest.mark.parametrize(
    ("other", "remark"),
    [
        (trend(20, fee=0), "'other' paid other costs: fee 0.0 against 0.001"),
        (dataclasses.replace(SLOW, trained_on=0.5), "'other' was trained on 50.0% of its bars"),
    ],
)
def test_an_unfair_comparison_is_pointed_out(other, remark):
    with pytest.warns(bp.BtprepWarning, match=remark):
        FAST.statistics({"other": other})


@pytest.mark.parametrize(
    ("baselines", "message"),
    [
        ({"x": trend(5, BARS * 1.01)}, "other bars, which first differ at 2001-01-01"),
        ({"x": trend(5, BARS.drop(BARS.index[9]))}, "other bars, which first differ at 2001-01-10"),
        ({"x": trade(BARS.shift(500, "D"), np.ones(400))}, "shares no bars"),
        ({"x": trade(BARS.tz_localize("UTC"), np.ones(400))}, "times with a zone"),
        ({"x": trend(5, BARS[:100]), "y": trend(5, BARS[200:])}, "no bars in common"),
        ({"flat": SLOW}, "already has a column 'flat'"),
        ({"x": "sign(close)"}, "must be a Result"),
        ([SLOW], "must map names to results"),
    ],
)
def test_what_cannot_be_compared_is_refused(baselines, message):
    with pytest.raises(bp.BtprepError, match=message):
        FAST.statistics(baselines)


def test_closes_that_are_carried_from_a_history_do_not_make_other_bars():
    """One asset was delisted before the test bars, and another lacks the first of them."""
    bars = bp.synthetic.relative_value(100, assets=3).bars
    times = bars["s0"].index
    bars |= {"s1": bars["s1"][:10], "s2": bars["s2"].drop(times[60])}
    targets, market = pd.DataFrame(1.0, times[61:], list(bars)), bp.Market(portfolio=True)
    with_history, alone = (bp.backtest(targets, x, market) for x in (bars, bp.split(bars, times[60])[1]))
    with pytest.warns(bp.BtprepWarning, match="the 40 bars that they share"):
        leads = [a.statistics({"b": b}).loc["lead", "b"] for a, b in [(with_history, alone), (alone, with_history)]]
    assert leads == pytest.approx([0, 0])
    with pytest.raises(bp.DataError, match=f"first differ at {times[70].date()}"):
        alone.statistics({"b": bp.backtest(targets, bars | {"s0": bars["s0"].drop(times[70])}, market)})


def test_a_result_makes_a_page_without_an_agent_in_which_a_name_stays_text():
    page = BeautifulSoup(FAST.report({MARKUP: trend(20, BARS[50:])}).html, "html.parser")
    assert str(FAST.verdict()) in page.text
    assert page.thead("th")[-1].text == MARKUP
    assert not page.select("#ours")
    assert "the 350 bars that they share" in page.text
    assert page.find("img", alt="Return after costs, beside the baselines")


def test_each_of_several_instruments_has_its_own_lead_and_needs_its_own_baseline():
    found = {"a": FAST, "b": SLOW}
    heading, a, b = describe("", found, {"slow": {"b": SLOW, "a": SLOW}}).splitlines()[1:4]
    assert heading.endswith("lead over slow")
    assert f"{FAST.statistics({'slow': SLOW}).loc['lead', 'slow']:+.2%} (" in a
    assert b.endswith("0% (0% to 0%)")
    with pytest.raises(bp.DataError, match="no account for the bars of b"):
        describe("", found, {"slow": {"a": SLOW}})
