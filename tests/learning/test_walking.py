"""`Agent.walk_forward` and `forecast`, against plain loops."""

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from btprep import timers
from btprep.data.folds import walking_folds
from btprep.layers import ForwardReturn, LabelColumn
from tests.helpers import ROUND, small_agent

MARKET = bp.Market(fee=0.0005)
DAYS = pd.date_range("2000-01-01", periods=1461, name="time")
BARS = bp.synthetic.autocorrelated(len(DAYS), correlation=0.3, volatility=0.01).set_axis(DAYS)
WALK = {"start": "2002-01-01", "every": "1Y", "progress": False}


def direct():
    return bp.Agent(bp.SparsePolicy(["100 * returns(close)"]), MARKET, bp.Direct(members=2))


@pytest.fixture(scope="module")
def walked():
    agent = direct()
    return agent, agent.walk_forward(BARS, **WALK)


def test_folds_follow_the_calendar_from_the_start_and_a_window_slides():
    folds = walking_folds(DAYS, "2001-07-01", "6M", "1Y")
    assert [f"{fold.test.first:%Y-%m-%d}" for fold in folds][:2] == ["2001-07-01", "2002-01-01"]
    assert folds[-1].test.last == DAYS[-1]
    for fold in folds:
        assert fold.train == (fold.test.first - pd.DateOffset(years=1), fold.test.first - pd.Timedelta(days=1))
    assert [fold.test.first for fold in walking_folds(DAYS, None, 365, None)] == [DAYS[730], DAYS[1095]]


@pytest.mark.parametrize("market", [{"stop_loss": 0.02}, pytest.param({"decide_every": 7}, marks=pytest.mark.slow)])
def test_one_account_runs_through_every_refit(market):
    agent = bp.Agent(bp.Rule("sign(diff(close, 20))"), bp.Market(fee=0.001, **market))
    found, expected = agent.walk_forward(BARS, **WALK | {"every": 100}), agent.backtest(BARS["2002":], BARS[:"2001"])
    assert len(found.fits) == 8
    pd.testing.assert_frame_equal(found.frame, expected.frame)
    pd.testing.assert_frame_equal(found.trades, expected.trades)


def test_each_period_is_traded_by_a_fit_on_the_bars_before_it(walked):
    agent, result = walked
    assert result.fits[["bars", "flat"]].to_numpy().tolist() == [[731, False], [1096, False]]
    assert result.fits["end"].tolist() == [DAYS[730], DAYS[1095]]
    assert result.trained_on == 0
    last = agent.backtest(BARS["2003":], BARS[:"2002"]).frame["target"]
    np.testing.assert_allclose(result.frame["target"]["2003-02":], last["2003-02":], atol=1e-6)
    alone = direct().fit(BARS[:"2001"], progress=False)
    assert alone.held_out.t == pytest.approx(result.fits["t"][0])
    first = alone.backtest(BARS.loc["2002"], BARS[:"2001"]).frame["target"]
    np.testing.assert_allclose(result.frame["target"].loc["2002"], first, atol=1e-6)


def test_an_interrupt_loses_one_fit_and_no_refit_compiles(walked, monkeypatch):
    agent, folds = direct(), []

    def fit(*arguments, fold, **options):
        folds.append(fold)
        if folds == [0, 1]:
            raise KeyboardInterrupt
        type(agent._state).fit(agent._state, *arguments, fold=fold, **options)

    monkeypatch.setattr(agent._state, "fit", fit)
    with pytest.raises(KeyboardInterrupt):
        agent.walk_forward(BARS, **WALK)
    pd.testing.assert_frame_equal(agent._walk.so_far().frame, walked[1].frame.loc["2002"])
    with timers.record() as recording:
        result = agent.walk_forward(BARS, **WALK)
    assert folds == [0, 1, 1]
    pd.testing.assert_frame_equal(result.frame, walked[1].frame)
    assert "compiling" not in str([recording.summary(), agent._state.recording.summary()])


@pytest.mark.slow
def test_an_agent_that_has_seen_the_test_bars_forgets_them_first():
    agents = [small_agent().fit(bars, ROUND) for bars in (BARS, BARS[400:])]
    one, other = (agent.walk_forward(BARS, steps=ROUND, **WALK) for agent in agents)
    assert (one.trained_on, agents[0].steps) == (0, 2 * ROUND)
    assert all(map(np.array_equal, *(agent.policy.get_weights() for agent in agents)))
    pd.testing.assert_frame_equal(one.frame, other.frame)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["loaded", "deep", "ensemble", "only summarised"])
def test_default_features_that_were_chosen_from_the_test_bars_are_chosen_again(kind, tmp_path):
    bars = BARS.assign(flow=np.random.default_rng(0).normal(size=len(BARS)) + np.where(DAYS >= "2002", 0.4, 0))

    def new():
        policy = bp.FeedForwardPolicy(units=2, window=2) if kind == "deep" else bp.SparsePolicy(extra=["sign(flow)"])
        agent = bp.Agent(policy, MARKET, bp.Direct(members=2, patience=1))
        return bp.Agent(bp.Ensemble([agent, bp.Rule("1")], [3, 1]), MARKET) if kind == "ensemble" else agent

    def features(agent):
        policy = agent.policy.members[0] if kind == "ensemble" else agent.policy
        return {name: x.expressions for name, x in policy.market_streams().items()}

    seen, fresh = new(), new()
    if kind == "only summarised":
        seen.summary(bars)
    else:
        seen.fit(bars, progress=False)
    if kind == "loaded":
        seen.save(tmp_path)
        seen = bp.load(tmp_path)
    with_hindsight = features(seen)
    found, expected = (agent.walk_forward(bars, **WALK | {"every": "2Y"}) for agent in (seen, fresh))
    assert with_hindsight != features(seen) == features(fresh)
    pd.testing.assert_frame_equal(found.frame, expected.frame)


@pytest.mark.slow
def test_an_ensemble_walks_several_instruments_of_which_one_lists_late():
    agent = bp.Agent(bp.Ensemble([direct(), bp.Rule("sign(diff(close))")]), MARKET)
    results = agent.walk_forward({"a": BARS, "b": BARS["2003-02":]}, **WALK)
    assert results["a"].frame.index[0] == DAYS[731]
    assert results["b"].frame.index[0] > pd.Timestamp("2003-02")
    assert results["a"].verdict().edge


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"start": "1999-01-01"}, bp.DataError, "leave none to learn from"),
        ({"start": "2030-01-01"}, bp.DataError, "leave none to test"),
        ({"start": "soon"}, bp.ConfigError, "not a date"),
        ({"every": "often"}, bp.ConfigError, "every is 'often'"),
        ({"window": 0}, bp.ConfigError, "window is 0"),
        ({"start": "2000-01-20"}, bp.DataError, "The fit for 2000-01-20T00:00:00 onwards failed. Direct needs"),
    ],
)
def test_mistakes_are_explained(options, error, words):
    with pytest.raises(error, match=words):
        direct().walk_forward(BARS, **WALK | options)


class LeastSquares:
    def fit(self, x, y):
        assert not hasattr(self, "weights")
        self.weights = np.linalg.lstsq(x, y)[0]

    def predict(self, x):
        return x @ self.weights


def test_a_forecast_equals_a_plain_loop_whose_labels_stop_short_of_the_scored_bars():
    other = bp.synthetic.autocorrelated(len(DAYS), seed=1).set_axis(DAYS)[500:]
    bars = {"a": BARS, "b": other}
    found = bp.forecast(LeastSquares(), bars, "returns(close)", ForwardReturn(), horizon=5, window="1Y", **WALK)
    closes = pd.DataFrame({symbol: frame.close for symbol, frame in bars.items()})
    for year in (2002, 2003):
        x, y = closes.pct_change().loc[str(year - 1)], closes.loc[str(year - 1)].pct_change(5).shift(-5)
        slope = (x * y).sum(axis=None) / (x.where(y.notna()) ** 2).sum(axis=None)
        np.testing.assert_allclose(found.loc[str(year)], slope * closes.pct_change().loc[str(year)], rtol=1e-8)
    assert found.index.equals(DAYS[731:])


def test_a_forecast_neither_learns_from_nor_scores_an_asset_outside_its_universe():
    a, b, c = (bp.synthetic.autocorrelated(len(DAYS), seed=n).set_axis(DAYS).assign(member=1.0) for n in range(3))
    arguments = "cs_zscore(returns(close)) * abs(returns(close))", "cs_zscore(returns(close))"
    expected = bp.forecast(LeastSquares(), {"a": a, "b": b}, *arguments, **WALK)
    bars = {"a": a, "b": b, "c": c.assign(member=1.0 * (DAYS[-1] == DAYS))}
    found = bp.forecast(LeastSquares(), bars, *arguments, universe="member", **WALK)
    pd.testing.assert_frame_equal(found[["a", "b"]][:-1], expected[:-1])
    assert list(found.c.dropna().index) == [DAYS[-1]]
    with pytest.raises(bp.DataError, match="Did you mean 'member'"):
        bp.forecast(LeastSquares(), bars, *arguments, universe="members", **WALK)


def test_no_later_bar_changes_a_forecast():
    changed = pd.concat([BARS[:1200], 3 * BARS[1200:]])
    one, other = (
        bp.forecast(LeastSquares(), bars, "standardise(returns(close))", "standardise(diff(close))", **WALK)
        for bars in (BARS, changed)
    )
    pd.testing.assert_series_equal(one[: 1200 - 731], other[: 1200 - 731])


def test_a_forecast_refuses_what_could_leak():
    labelled = BARS.assign(y=BARS.close.pct_change().shift(-1).fillna(0))
    with pytest.raises(bp.ConfigError, match="Say how many bars ahead"):
        bp.forecast(LeastSquares(), labelled, "returns(close)", LabelColumn("y"), **WALK)
    with pytest.raises(bp.DataError, match="'y'"):
        bp.forecast(LeastSquares(), labelled, "y", ForwardReturn(), **WALK)
    with pytest.raises(bp.ConfigError, match="an object with fit and predict"):
        bp.forecast(LeastSquares, BARS, "returns(close)", ForwardReturn(), **WALK)
