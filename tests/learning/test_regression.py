"""`Direct` in closed form: its terms against the model's cell, its posterior, its features, and what it finds."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from benchmarks import faint_edges
from btprep.data.instruments import as_instruments
from btprep.learning.direct.held_out import figures_of
from btprep.learning.direct.regression import Outcomes, solve
from btprep.learning.direct.selection import Evidence, Prior, posterior_weights
from btprep.strategies.policies.default_features import default_features
from btprep.strategies.policies.terms import SparseCell, Terms

HOURS = pd.date_range("2024-01-01", periods=336, freq="h")  # from a Monday
CLOCKS = [f"{clock}().{part}" for clock in ("time_of_day", "time_of_week") for part in ("sin", "cos")]
TERMS = Terms(["a", "b", *CLOCKS])


def rows_with_clocks():
    clocks = bp.compute_features(bp.synthetic.random_walk(len(HOURS)).set_axis(HOURS), CLOCKS)
    return np.column_stack([np.random.default_rng(0).normal(0, 2, (len(HOURS), 2)), clocks]).astype(np.float32)


def test_the_cell_and_the_screen_agree_with_the_terms_one_by_one():
    rng, x = np.random.default_rng(1), rows_with_clocks()
    values, weights, y = TERMS.values(x, np.arange(TERMS.count)), rng.normal(size=TERMS.count), rng.normal(size=len(x))
    cell = SparseCell(TERMS)
    cell.build(x.shape)
    constant, of_cell = TERMS.for_cell(weights)
    cell.set_weights(of_cell)
    np.testing.assert_allclose(cell(x, ())[0][:, 0] + constant, values @ weights, atol=1e-3)
    np.testing.assert_allclose(TERMS.sums(x, y), [y @ values, y**2 @ values**2], rtol=1e-4, atol=1e-3)


def test_each_term_is_what_its_name_says():
    x = rows_with_clocks()
    table = pd.DataFrame(TERMS.values(x, np.arange(TERMS.count)), columns=list(map(TERMS.name, range(TERMS.count))))
    expected = {
        "squash(b) * (a)": np.tanh(x[:, 1]) * x[:, 0],
        "the tails of b, from 1.5 to 2.5": np.sign(x[:, 1]) * np.clip(abs(x[:, 1]) - 1.5, 0, 1),
        "bars that start from 22:00 until 03:00": (HOURS.hour >= 22) | (HOURS.hour < 3),
        "bars that start from Sun until Tue": HOURS.day_of_week.isin([6, 0]),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(table[name], values, atol=1e-6)


def posterior(t):
    """For independent candidates that earned these t-statistics, evenly over eight slices."""
    evidence = Evidence(np.tile(np.divide(t, 8), (8, 1)), np.tile(np.eye(len(t)) / 8, (8, 1, 1)))
    return posterior_weights(evidence, Prior(np.full(len(t), 1 / len(t)), np.ones(len(t))))[-1]


def test_the_posterior_keeps_one_strong_signal_alone_and_many_weak_ones_together():
    luck = np.resize([1.0, -1.0], 19)
    strong = posterior([10, *luck])
    assert strong[0] == pytest.approx(10, rel=0.05)
    assert np.abs(strong[1:]).max() < 0.25
    np.testing.assert_allclose(posterior(2 * luck), 2 * luck * 3 / 4, rtol=0.1)  # as ridge with a variance of 4 - 1


def solved(edge, cost=0.0, times=8000, assets=1, memory=1):
    """Regress returns whose mean is `edge(a, b, fraction of the time)` on two features."""
    rng = np.random.default_rng(2)
    x = pd.DataFrame(rng.normal(size=(times + memory, 2 * assets))).rolling(memory).sum()[memory:] / memory**0.5
    x = x.to_numpy(np.float32).reshape(times, assets, 2)
    returns = edge(x[..., 0], x[..., 1], np.linspace(0, 1, times)[:, None]) + rng.normal(size=(times, 1))
    outcomes, terms = Outcomes(x, returns.astype(np.float32), np.ones_like(x[..., 0]), cost), Terms(["a", "b"])
    found = solve(terms, outcomes, np.linspace(0, times, 9).astype(int), gap=5)
    return found, pd.Series(found.importance, list(map(terms.name, found.chosen)))


def test_it_trades_the_new_sign_of_an_edge_that_flipped_and_counts_only_the_blocks_since():
    found, importance = solved(lambda a, b, time: np.where(time < 5 / 8, 0.15, -0.15) * a)
    assert importance["a"] < -0.9
    assert found.current.tolist() == [False] * 5 + [True] * 3


def test_an_edge_that_ended_is_not_expected_to_go_on():
    assert solved(lambda a, b, time: np.where(time < 0.5, 0.2, 0) * a)[0].expected_t < 2
    assert solved(lambda a, b, time: 0.1 * a)[0].expected_t == pytest.approx(0.1 * 8000**0.5, rel=0.25)


def test_assets_that_move_together_count_as_one():
    one, many = (solved(lambda a, b, time: 0.1 + 0 * a, assets=n)[0].expected_t for n in (1, 30))
    assert many == pytest.approx(one, rel=0.3)


def test_a_neutral_portfolio_ignores_what_all_its_assets_have_in_common():
    rng, terms = np.random.default_rng(3), Terms(["a"])
    x = rng.normal(size=(2000, 5, 1)).astype(np.float32)
    returns = (0.1 * x[..., 0] + rng.normal(size=(2000, 5))).astype(np.float32)
    outcomes = Outcomes(x, returns - returns.mean(axis=1, keepdims=True), np.ones_like(returns), cost=0.0)
    constant, feature = solve(terms, outcomes, np.arange(0, 2001, 250), gap=1).importance[:2]
    assert (constant, feature) == (0, pytest.approx(1, abs=0.1))


def test_the_band_widens_with_the_cost_and_a_strong_forecast_fills_the_position():
    free, dear = (solved(lambda a, b, time: 0.06 * a, cost, memory=30)[0] for cost in (0, 0.1))
    assert free.band < 0.01 < 0.1 < dear.band
    assert abs(free.weights).max() < 1 < 3 < abs(solved(lambda a, b, time: 0.3 * a)[0].weights).max()


@pytest.mark.parametrize(("late", "faded"), [(0.2, False), (0.0, True)])
def test_the_latest_blocks_can_contradict_the_rest(late, faded):
    rows, times = np.arange(8000), pd.date_range("2000", periods=8000)
    blocks = SimpleNamespace(moment=rows, times=times, edges=np.arange(0, 8001, 1000))
    net = np.resize([1.0, -1.0], 8000) + np.where(rows < 6000, 0.2, late)
    figures = figures_of(blocks, rows, net, 0 * net, np.ones(8, bool))
    assert figures.faded == faded
    assert figures.t == pytest.approx(net.mean() / net.std(ddof=1) * 4000**0.5)
    assert figures.blocks[0, 2] == pytest.approx(0.2 * 365**0.5, rel=0.01)


def features_of(bars, **market):
    return default_features(bp.Market(**market), as_instruments(bars))


def test_default_features_are_of_unit_scale_whatever_the_columns():
    rng, bars = np.random.default_rng(4), bp.synthetic.trend(3000, price=2e-8, volatility=1e-4).bars
    sparse = np.where(rng.random(3000) < 0.7, np.nan, rng.normal(5e-6, 1e-6, 3000))
    bars = bars.assign(level=1e9 + rng.normal(0, 1e6, 3000).cumsum(), funding=sparse, same=7.0)
    expressions = features_of(bars)
    table = bp.compute_features(bars, expressions)[400:]
    assert table.std().between(0.3, 2).all()
    assert not table.isna().any(axis=None)
    assert [any(name in text for text in expressions) for name in ("level", "funding", "same")] == [True, True, False]


def test_default_features_leave_out_the_terms_of_trade():
    bars = bp.synthetic.trend(3000).bars
    terms = dict.fromkeys(["adj_close", "raw_close", "contract", "cost"], 1e-6 * bars.close)
    assert default_features(bp.Market(fee="cost"), {"": bars.assign(**terms)}) == features_of(bars)


def test_default_features_tell_a_positive_carry_from_a_negative_one():
    frame, noise = bp.synthetic.trend(1000).bars, np.random.default_rng(0).normal(0, 0.001, 1000)
    bars = {"a": frame.assign(carry=0.07 + noise), "b": frame.assign(carry=-0.07 + noise)}
    tables = bp.compute_features(bars, [text for text in features_of(bars) if "carry" in text])
    assert (tables["a"].mean() - tables["b"].mean()).max() > 1.5


@pytest.mark.parametrize("market", [{}, {"symbols": ["follower"]}])
def test_default_features_read_another_symbol_only_if_it_leads(market):
    leading, apart = (bp.synthetic.lead_lag(4000, strength=x).bars for x in (0.2, 0))
    assert any("leader.close" in text for text in features_of(leading, **market))
    assert not any("log_returns(follower" in text for text in features_of(leading, **market))
    assert not any(".close" in text for text in features_of(apart, **market))


def test_extra_features_join_the_default_ones():
    bars = bp.synthetic.random_walk(200)
    policy = bp.SparsePolicy(extra=["rsi(close, 14) / 50 - 1"])
    policy.choose_features(bp.Market(), as_instruments(bars), "direct")
    assert list(policy.streams["market"].expressions) == [*features_of(bars), "rsi(close, 14) / 50 - 1"]
    with pytest.raises(bp.ConfigError, match="the policy has its own"):
        bp.SparsePolicy(["diff(close)"], extra=["volume"])


def test_a_portfolio_is_sized_by_risk_says_what_it_kept_and_reloads(tmp_path):
    train, test = bp.split(bp.synthetic.shared(1500, assets=3, period=5, strength=0.2).bars, 0.2)
    policy = bp.SparsePolicy([f"sum(volscale(returns(close), 32), {n}) / {n**0.5:.3g}" for n in (5, 40)])
    agent = bp.Agent(policy, bp.Market(portfolio=True, fee=0), bp.Direct(members=4)).fit(train, progress=False)
    found, result = agent.held_out, agent.backtest(test, train)
    assert (len(agent.learning_curve), found.flat, len(found.blocks)) == (1, False, 4)
    assert found.features.index[0] == policy.streams["market"].expressions[0] in str(found)
    held = result.exposures.abs().mean()
    assert held["s0"] > 3 * held["s2"]  # which is ten times as volatile

    agent.save(tmp_path)
    loaded = bp.load(tmp_path)
    assert loaded.held_out.summary() == found.summary()
    assert all(map(np.array_equal, loaded.policy.get_weights(), policy.get_weights()))


def test_a_saved_regression_decides_as_it_did():
    folder = Path(__file__).parents[1] / "samples" / "regression-4"
    agent, expected = bp.load(folder), json.loads((folder / "expected.json").read_text())
    assert agent.held_out.summary() == expected["held_out"] | {"network": None}
    targets = agent.backtest(bp.read_bars(folder / "bars.csv")).frame["target"]
    np.testing.assert_allclose(targets, expected["targets"], atol=1e-4)
    assert targets.std() > 0.3


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fraction"), [("time_of_day", 0.75), ("lead_lag", 0.85), ("shared", 0.9)])
def test_it_finds_most_of_a_faint_edge(name, fraction):
    found = faint_edges.measure(faint_edges.CASES[name], range(1))
    assert (found["direct"] > fraction * found["best"]).all()
