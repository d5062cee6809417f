import numpy as np
import pandas as pd
import pytest
from arch.bootstrap import StationaryBootstrap
from arch.univariate import StudentsT

from btprep import BtprepError, ConfigError, read_bars, split, synthetic


def log_returns(bars):
    return np.log(bars.close / bars.open).to_numpy()


@pytest.mark.parametrize("correlation", [-0.3, 0, 0.25, 0.9])
def test_returns_have_the_correlation_and_spread_asked_for(correlation):
    returns = log_returns(synthetic.autocorrelated(200_000, correlation=correlation, volatility=0.002))
    assert np.corrcoef(returns[:-1], returns[1:])[0, 1] == pytest.approx(correlation, abs=0.01)
    assert returns.std() == pytest.approx(0.002, rel=0.02)


def test_doubling_equals_the_recurrence():
    shocks = np.random.default_rng(3).normal(0, 0.001, 100)
    expected = [shocks[0]]
    for shock in shocks[1:]:
        expected.append(0.9 * expected[-1] + np.sqrt(1 - 0.9**2) * shock)
    np.testing.assert_allclose(
        log_returns(synthetic.autocorrelated(100, correlation=0.9, seed=3)), expected, atol=1e-14
    )


def test_the_sine_repeats_with_its_period():
    close = synthetic.sine(100, period=20, amplitude=0.1, price=5).close.to_numpy()
    np.testing.assert_allclose(close[20:], close[:-20])
    assert close.max() == pytest.approx(5 * np.exp(0.1))


def test_geometric_brownian_prices_grow_at_their_drift():
    bars = synthetic.geometric_brownian(50_000, drift=0.005, volatility=0.1)
    assert (bars.close / bars.open).mean() == pytest.approx(np.exp(0.005), abs=0.0015)
    assert log_returns(bars).std() == pytest.approx(0.1, rel=0.02)


def test_an_ornstein_uhlenbeck_price_is_half_way_back_after_its_half_life():
    away = np.log(synthetic.ornstein_uhlenbeck(200_000, half_life=10, deviation=0.02, price=7).close / 7)
    assert away.autocorr(10) == pytest.approx(0.5, abs=0.02)
    assert (away.mean(), away.std()) == pytest.approx((0, 0.02), abs=0.001)


def test_regimes_have_their_own_returns_and_last_as_long_as_asked():
    drifts, volatilities = [-0.001, 0, 0.001], [1e-5, 2e-5, 4e-5]
    returns = log_returns(synthetic.regime_switching(drifts=drifts, volatilities=volatilities, duration=20))
    regimes = np.rint(returns / 0.001)
    assert len(returns) / np.count_nonzero(np.diff(regimes)) == pytest.approx(20, rel=0.05)
    assert [returns[regimes == n].std() for n in (-1, 0, 1)] == pytest.approx(volatilities, rel=0.03)
    assert [np.mean(regimes == n) for n in (-1, 0, 1)] == pytest.approx([1 / 3] * 3, abs=0.03)


def test_heavy_tails_keep_their_volatility():
    returns = log_returns(synthetic.heavy_tails(400_000, degrees=5, volatility=0.002))
    assert returns.std() == pytest.approx(0.002, rel=0.02)
    # From a table of Student's t: with 5 degrees, one draw in 1,000 is beyond 6.869.
    assert np.mean(np.abs(returns) > 6.869 * 0.002 * np.sqrt(3 / 5)) == pytest.approx(0.001, rel=0.2)


def test_a_pair_reverts_at_its_ratio_and_at_no_other():
    a, b = (bars.close for bars in synthetic.cointegrated(ratio=3, half_life=10).values())
    assert np.polyfit(b, a, 1)[0] == pytest.approx(3, abs=0.02)
    assert (a - 3 * b).autocorr(10) == pytest.approx(0.5, abs=0.03)
    assert (a - b).autocorr(10) > 0.98


@pytest.mark.parametrize(
    "name", sorted({*synthetic.__all__} - {"Planted", "block_bootstrap", "fit_ornstein_uhlenbeck"})
)
def test_bars_open_at_the_last_close_pass_the_reader_and_repeat(name):
    made, again = (getattr(synthetic, name)(50) for _ in range(2))
    made, again = (x.bars if isinstance(x, synthetic.Planted) else x for x in (made, again))
    bars, again = (next(iter(x.values())) if isinstance(x, dict) else x for x in (made, again))
    np.testing.assert_array_equal(bars.open[1:], bars.close[:-1])
    pd.testing.assert_frame_equal(read_bars(bars), again, check_freq=False)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (synthetic.geometric_brownian, {"drift": 0.05}, "per bar"),
        (synthetic.geometric_brownian, {"drift": np.nan}, "nan"),
        (synthetic.ornstein_uhlenbeck, {"half_life": 0}, "half_life"),
        (synthetic.regime_switching, {"drifts": [0, 0, 0]}, "3 drifts and 2"),
        (synthetic.regime_switching, {"volatilities": [1, -1]}, r"volatilities\[1\]"),
        (synthetic.regime_switching, {"duration": 0.5}, "duration"),
        (synthetic.heavy_tails, {"degrees": 2}, "degrees"),
        (synthetic.cointegrated, {"ratio": -1}, "ratio"),
    ],
)
def test_a_market_that_cannot_be_made_is_refused(make, settings, message):
    with pytest.raises(ConfigError, match=message):
        make(**settings)


@pytest.mark.parametrize("settings", [{"bars": 0}, {"bars": 10**12}, {"correlation": 1}, {"price": -1}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        synthetic.autocorrelated(**settings)


@pytest.mark.parametrize("name", ["trend", "reversal", "factor", "regime", "zigzag", "order_flow"])
def test_the_expected_return_is_the_mean_of_the_next_one_and_leaves_nothing_to_find(name):
    bars, expected = getattr(synthetic, name)(200_000, volatility=0.002, price=3e-8)
    following = bars.close.pct_change().shift(-1)
    assert following.cov(expected) / expected.var() == pytest.approx(1, abs=0.2)
    assert (following - expected).std() == pytest.approx(0.002, rel=0.02)
    assert abs((following - expected).corr(bars.close.pct_change(50))) < 0.01
    assert (bars.high >= bars[["open", "close"]].max(axis=1)).all()


@pytest.mark.parametrize("name", ["interaction", "threshold", "candle", "time_of_day", "flip", "lead_lag", "shared"])
def test_a_patterns_expected_return_is_the_mean_of_the_next_one(name):
    bars, expected = getattr(synthetic, name)(
        **{"bars": 5000, "strength": 0.3} if name == "shared" else {"strength": 0.3}
    )
    bars = next(iter(bars.values())) if isinstance(bars, dict) else bars
    expected, following = pd.DataFrame(expected).iloc[:, 0], bars.close.pct_change().shift(-1)
    assert following.cov(expected) / expected.var() == pytest.approx(1, abs=0.2)
    assert (bars.high > bars[["open", "close"]].max(axis=1)).mean() > 0.5


def test_a_drift_is_steady_a_decay_ends_and_the_hours_are_those_asked_for():
    np.testing.assert_allclose(synthetic.drift(100, strength=0.1, volatility=0.01).expected, 0.001)
    assert (synthetic.decay(100, gone=60).expected != 0).tolist() == [True] * 60 + [False] * 40
    earned = np.sign(synthetic.time_of_day(48, rising=(22, 1), falling=(5, 6)).expected).shift()[24:]
    assert {time.hour: x for time, x in earned.items() if x} == {0: 1, 5: -1, 22: 1, 23: 1}


def test_a_zigzag_is_hidden_from_linear_functions_of_past_returns():
    bars, expected = synthetic.zigzag()
    returns = bars.close.pct_change()
    assert max(abs(expected.corr(returns.shift(lag))) for lag in range(16)) < 0.12
    assert expected.corr(np.sign(returns * returns.shift()).rolling(12).sum()) < -0.9


def test_nothing_has_clustered_volatility_and_no_edge():
    bars, expected = synthetic.nothing()
    returns = bars.close.pct_change()
    assert abs(returns.autocorr()) < 0.02 < returns.abs().autocorr(20) - 0.05
    assert not expected.any()


def test_a_trend_that_would_run_away_is_refused():
    with pytest.raises(ConfigError, match=r"feed on themselves without bound from 0\.076 on"):
        synthetic.trend(strength=0.1)


def test_relative_value_has_a_common_factor_and_an_edge_that_is_neutral():
    bars, expected = synthetic.relative_value(20_000, assets=10, strength=0.05, price=3e-8)
    following = pd.DataFrame({symbol: x.close.pct_change().shift(-1) for symbol, x in bars.items()})[:-1]
    assert following.s0.corr(following.s1) == pytest.approx(0.5, abs=0.04)
    assert expected.sum(axis=1).abs().max() < 1e-15
    found, foretold = following.stack(), expected[:-1].stack()
    assert found.cov(foretold) / foretold.var() == pytest.approx(1, abs=0.15)
    assert foretold.std() / 0.015 == pytest.approx(0.05, rel=0.2)


def test_a_fitted_process_is_that_of_least_squares_and_of_the_likeliest_tails():
    settings = {"half_life": 12, "deviation": 0.02, "degrees": 4, "price": 3e-8}
    bars = synthetic.ornstein_uhlenbeck(50_000, **settings)
    fit, logs = synthetic.fit_ornstein_uhlenbeck(bars), np.log(bars.close.to_numpy())
    slope, intercept = np.polyfit(logs[:-1], logs[1:], 1)
    shocks = logs[1:] - slope * logs[:-1] - intercept
    degrees = np.linspace(3, 6, 100)
    likelihoods = [StudentsT().loglikelihood([x], shocks, np.full_like(shocks, shocks.var())) for x in degrees]
    assert fit.pop("degrees") == pytest.approx(degrees[np.argmax(likelihoods)], rel=0.02)
    expected = np.log(0.5) / np.log(slope), shocks.std() / np.sqrt(1 - slope**2), np.exp(intercept / (1 - slope))
    np.testing.assert_allclose(list(fit.values()), expected, rtol=1e-7)
    np.testing.assert_allclose(list(synthetic.fit_ornstein_uhlenbeck(bars).values()), list(settings.values()), rtol=0.1)


def test_a_bootstrap_draws_the_bars_that_arch_does_and_the_same_ones_for_every_symbol():
    bars = synthetic.relative_value(300, assets=2).bars
    drawn = synthetic.block_bootstrap(bars, block=7, seed=3)
    rows = 1 + StationaryBootstrap(7, np.arange(299), seed=np.random.default_rng(3)).update_indices()

    def moves(x):
        return x.iloc[:, :4].div(x.close.shift(), axis=0).assign(volume=x.volume)

    for symbol, own in bars.items():
        assert drawn[symbol].index.equals(own.index)
        assert drawn[symbol].iloc[0].equals(own.iloc[0])
        np.testing.assert_allclose(moves(drawn[symbol])[1:], moves(own).iloc[rows], rtol=1e-12)
    pd.testing.assert_frame_equal(synthetic.block_bootstrap(bars["s0"], block=7, seed=3), drawn["s0"])


WALK = synthetic.random_walk(100)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: synthetic.fit_ornstein_uhlenbeck(synthetic.geometric_brownian(500, drift=0.01)), "do not revert"),
        (lambda: synthetic.fit_ornstein_uhlenbeck(WALK[:10]), "30 or more"),
        (lambda: synthetic.block_bootstrap(WALK, block=0), "block is 0"),
        (lambda: synthetic.block_bootstrap(WALK, block=100), "Shorten the block"),
        (lambda: synthetic.block_bootstrap({"a": WALK, "b": WALK[1:]}), "have other times"),
        (lambda: synthetic.relative_value(assets=1), "assets is 1"),
    ],
)
def test_bars_that_nothing_can_be_made_of_are_refused(make, message):
    with pytest.raises(BtprepError, match=message):
        make()


def test_a_planted_market_in_place_of_its_bars_is_named():
    with pytest.raises(BtprepError, match=r"Pass its \.bars"):
        split(synthetic.trend(100))
