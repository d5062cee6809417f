from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from btprep.evaluation.verdict import judge
from tests.evaluation.strategies import (
    MARKETS,
    RULES,
    bars_from,
    buys_dips,
    coin,
    drifting,
    follow_trends,
    follow_until_a_jump,
    level,
    rebalance,
    trade,
)


def claims(market, rule, count, bars=1000, **options):
    """How many of `count` strategies, each on a market of its own, are called an edge."""
    rng = np.random.default_rng([MARKETS.index(market), RULES.index(rule)])
    markets = (bars_from(market(rng, bars)) for _ in range(count))
    return sum(trade(x, rule(rng, x["close"])).verdict(**options).edge for x in markets)


def planted(count=2000, fee=0.0, correlation=0.3, seed=0):
    """The best rule for a market whose returns follow the last."""
    bars = bp.synthetic.autocorrelated(count, correlation=correlation, seed=seed)
    return trade(bars, np.sign(correlation * (bars["close"] - bars["open"])), fee)


def t_statistic(x):
    return np.mean(x) / np.std(x, ddof=1) * np.sqrt(len(x))


def test_it_is_calibrated_over_500_strategies_with_no_edge():
    """With no costs, which would only hide false claims."""
    found = {(market.__name__, rule.__name__): claims(market, rule, 21) for market, rule in product(MARKETS, RULES)}
    print(f"{sum(found.values())} of {21 * len(found)}")
    assert 21 * len(found) >= 500
    assert sum(found.values()) <= 0.05 * 21 * len(found), found


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_it_is_calibrated_for_each_kind_of_strategy(rule):
    found = {market.__name__: claims(market, rule, 200) for market in MARKETS}
    print(rule.__name__, found)
    assert max(found.values()) <= 0.05 * 200, found


def test_buying_dips_is_not_flattered_by_hindsight():
    """A 60% interval should lie above 0 one time in five, though in hindsight it beats its mean position most times."""
    rng = np.random.default_rng(0)
    markets = [bars_from(drifting(rng, 300)) for _ in range(150)]
    leads = [trade(x, buys_dips(rng, x["close"])).verdict(confidence=0.6).lead for x in markets]
    assert abs(t_statistic(np.log1p([lead.value for lead in leads]))) < 2
    assert np.mean([lead.low > 0 for lead in leads]) <= 0.25


def test_a_slow_trend_rule_has_no_lead_and_no_lag_on_random_walks():
    """Set against its own mean position, it would lag by a standard error on every seed, and t would be near -7."""
    rng = np.random.default_rng(0)
    verdicts = [follow_trends(rng, 250, 100, strength=0).verdict() for _ in range(50)]
    assert abs(t_statistic([x.lead.value for x in verdicts])) < 2
    assert sum(x.edge for x in verdicts) <= 2


TRENDS = {5: (3, 0.09), 50: (25, 0.055), 250: (100, 0.039)}  # by lookback: the half-life, and the strength for t = 3


@pytest.mark.parametrize("count", [20, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("lookback", TRENDS)
def test_a_planted_trend_whose_return_has_a_t_of_3_is_mostly_an_edge(lookback, count):
    rng = np.random.default_rng(lookback)
    results = (follow_trends(rng, lookback, *TRENDS[lookback]) for _ in range(count))
    t, found = np.mean([(t_statistic(x.returns), x.verdict().edge) for x in results], axis=0)
    print(f"lookback {lookback}: t = {t:.2f}, and {found:.0%} of {count} are edges")
    assert 2.5 < t < 3.5
    assert found > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("lookback", TRENDS)
def test_a_trend_rule_is_seldom_an_edge_on_random_walks(lookback):
    rng = np.random.default_rng(lookback)
    found = np.mean([follow_trends(rng, lookback, 100, strength=0).verdict().edge for _ in range(400)])
    print(f"lookback {lookback}: {found:.1%} of 400 are edges")
    assert found <= 0.05


@pytest.mark.parametrize("count", [150, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("bars", [1000, 2500, 5000])
def test_gains_that_are_given_back_in_rare_jumps_are_no_edge_beyond_what_the_verdict_owns_up_to(bars, count):
    """In 1,000 bars, one test in seven meets no jump. Nothing can know of them, so it must own up to that."""
    rng = np.random.default_rng(bars)
    edges = [x for x in (follow_until_a_jump(rng, bars).verdict() for _ in range(count)) if x.edge]
    misled = sum(x.unseen_loss > 0.25 for x in edges)
    print(
        f"{bars} bars: {len(edges) / count:.1%} of {count} are edges, and {misled / count:.1%} claim to outlast a jump"
    )
    assert (misled if bars == 1000 else len(edges)) <= 0.05 * count
    assert all(f"too rare to have shown in {bars + 1:,} bars, would undo it" in str(x) for x in edges)


def test_it_says_when_a_result_is_mostly_that_of_being_long_or_short():
    returns, nearly_always = drifting(np.random.default_rng(0), 3000), 1.0 * (np.arange(3000) % 50 > 0)
    assert "mostly that of being long: holding its mean position, 98% long" in str(
        trade(bars_from(returns), nearly_always).verdict()
    )
    assert "mostly that of being short" in str(trade(bars_from(-returns), -nearly_always).verdict())
    timed = bp.synthetic.autocorrelated(2000)
    assert trade(timed, timed["close"] > timed["open"]).verdict().caveats == ()


def test_a_trend_rule_is_not_called_long_for_having_followed_the_rises():
    rng = np.random.default_rng(0)
    returns = np.repeat(rng.choice([-0.002, 0.002], (20, 1), p=[0.25, 0.75]), 200, axis=0) + rng.normal(
        0, 0.005, (4000, 1)
    )
    timed = rebalance(returns[50:], np.sign(pd.DataFrame(returns).rolling(50).sum().to_numpy()[49:-1]))
    assert timed.statistics().loc["net_exposure", "agent"] > 0.25
    assert (timed.verdict().edge, timed.verdict().caveats) == (True, ())


def test_luck_that_lasts_for_many_bars_is_allowed_for():
    """Slow coin tosses, on returns that run on so far that an error from single bars is a quarter of the true one."""
    rng = np.random.default_rng(0)
    markets = (bp.synthetic.autocorrelated(3000, correlation=0.9, seed=seed) for seed in range(60))
    assert sum(trade(x, np.repeat(rng.choice([-1, 1], 30), 100)).verdict().edge for x in markets) <= 3


def test_it_detects_the_planted_edge():
    verdicts = [planted(fee=0.00005, seed=seed).verdict() for seed in range(20)]
    assert all(verdict.edge for verdict in verdicts)
    assert str(verdicts[0]).startswith("An edge on these bars: the agent returned +")


def test_it_detects_a_slow_edge_and_one_that_is_long_only():
    sine, bars = bp.synthetic.sine(2000), bp.synthetic.autocorrelated(2000)
    assert trade(sine, np.sign(sine["close"] - sine["open"]), 0.0001).verdict().edge
    assert trade(bars, bars["close"] > bars["open"]).verdict().edge


def test_the_interval_holds_the_true_return_as_often_as_it_says():
    results = [planted(1000, seed=seed) for seed in range(100)]
    truth = np.expm1(999 * 0.3 * 0.001 * np.sqrt(2 / np.pi))
    estimates = [result.verdict(confidence=0.8).total_return for result in results]
    assert 72 <= sum(x.low < truth < x.high for x in estimates) <= 92
    assert estimates[0].value == pytest.approx(results[0].total_return)


def test_good_timing_that_does_not_pay_its_costs_is_no_edge():
    verdict = planted(fee=0.0006).verdict()
    assert verdict.lead.low > 0
    assert (verdict.finding, verdict.edge) == ("loss", False)


def test_a_rising_market_is_no_edge():
    bars = bars_from(drifting(np.random.default_rng(0), 3000))
    nearly = trade(bars, np.arange(3000) % 50 > 0).verdict()
    assert nearly.total_return.low > 0
    assert (nearly.finding, "the lead over random timing" in str(nearly)) == ("luck", True)
    assert trade(bars, np.ones(3000)).verdict().finding == "passive"


def test_a_rise_while_an_asset_is_listed_is_no_lead():
    listed, returns = (np.arange(3000) >= 1000) & (np.arange(3000) < 2000), np.zeros(3000)
    returns[listed] = 0.004 + level(np.random.default_rng(0), 1000)
    result = trade(bars_from(returns), listed)
    absent = replace(result, opens=result.opens[listed].reindex(result.opens.index))
    assert abs(absent.verdict().lead.value) < 0.02 < 1 < result.verdict().lead.value


@pytest.mark.parametrize(("share", "words"), [(1.0, "all"), (0.8, "80.0%")])
def test_it_says_when_the_bars_were_trained_on(share, words):
    verdict = replace(planted(), trained_on=share).verdict()
    assert not verdict.edge
    assert str(verdict).endswith(f"but {words} of these bars were trained on.")


def test_it_says_when_there_is_nothing_to_judge():
    bars = bp.synthetic.random_walk(100)
    assert repr(trade(bars, np.zeros(100)).verdict()) == "Nothing to judge: the agent never traded."
    assert planted(30).verdict().finding == "few_bars"
    assert trade(bars_from(np.full(100, 0.02)), np.full(100, -1)).verdict().finding == "ruin"


def test_the_best_of_20_is_no_edge_once_the_20_are_allowed_for():
    rng, naive, allowed = np.random.default_rng(0), 0, 0
    for _ in range(20):
        bars = bars_from(level(rng, 300))
        best = max((trade(bars, rng.choice([-1, 1], 300)) for _ in range(20)), key=lambda x: x.total_return)
        naive, allowed = naive + best.verdict().edge, allowed + best.verdict(trials=20).edge
    assert allowed <= 1 < 4 <= naive
    assert "allowing for 20 settings tried" in str(best.verdict(trials=20))


def test_luck_that_seeds_share_counts_once():
    rng = np.random.default_rng(0)
    bars = bars_from(level(rng, 500))
    result = trade(bars, coin(rng, bars["close"]))
    one, ten = result.verdict(), judge([result] * 10)
    assert (ten.total_return.low, ten.lead.high) == pytest.approx((one.total_return.low, one.lead.high))
    assert "the 10 backtests averaged" in str(ten)


def test_evidence_from_separate_markets_adds_up():
    results = [planted(500, correlation=0.05, seed=seed) for seed in range(30)]
    later = results[0].frame.index + pd.Timedelta(hours=4)
    bars = bp.synthetic.autocorrelated(500, correlation=0.05, seed=30).set_axis(later)
    results.append(trade(bars, np.sign(bars["close"] - bars["open"])))
    assert sum(result.verdict().edge for result in results) < 10
    assert judge(results).edge


@pytest.mark.parametrize("options", [{"confidence": 95}, {"confidence": "high"}, {"trials": 0}, {"trials": 2.5}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(bp.ConfigError, match=f"{next(iter(options))} is .*, but must be"):
        planted(50).verdict(**options)


@pytest.mark.parametrize(
    ("costs", "words"),
    [
        ({}, "Costs, all by default: fee 0.01%, slippage 0 and spread 0."),
        ({"fee": 0.001}, "Costs: fee 0.1%; by default, slippage 0 and spread 0."),
        ({"fee": 0, "slippage": 0.0005, "spread": 0.02}, "Costs: fee 0, slippage 0.05% and spread 0.02."),
    ],
)
def test_it_names_its_costs_and_says_which_were_defaults(costs, words):
    result = replace(planted(100), market=bp.Market(**costs))
    assert str(result.verdict()).endswith(words)
    for summary in (result.summary(), result.verdict().summary()):
        assert summary["costs"].items() >= ({"fee": 0.0001} | costs).items()
        assert set(summary["costs"]) - set(summary["default_costs"]) == set(costs)
