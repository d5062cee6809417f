import numpy as np
import pytest

from btprep import ConfigError, Market
from btprep.market.rewards import rewards
from btprep.market.settings import market_from
from btprep.market.state import concatenate_rows, open_accounts, rows_of
from tests.market.markets import REAL, bars_of, panel_of, simulator

UP_AND_DOWN = bars_of([100, 100, 110, 99], [100, 110, 99, 104.5])
LOG_RETURNS = np.log([1.1, 0.9, 104.5 / 99])


def earned(reward, bars=UP_AND_DOWN, **rules):
    market = Market(reward=reward, fee=0, **rules)
    ledger = simulator(market, panel_of(market, bars), [1] * len(bars))
    before = concatenate_rows([open_accounts(market, 1), rows_of(ledger.after, np.s_[:-1])])
    return rewards(market, before, ledger)[:-1]


def test_the_plain_rewards_are_as_worked_by_hand():
    np.testing.assert_allclose(earned("log_return"), LOG_RETURNS)
    np.testing.assert_allclose(earned("profit"), [0.1, -0.11, 0.055])
    np.testing.assert_allclose(earned("drawdown", drawdown_penalty=2), LOG_RETURNS - [0, 2 * 0.1, 0])


def test_the_differential_sharpe_is_the_slope_of_the_running_sharpe_ratio():
    mean = square = 0
    slopes = []
    for last in earned("log_return", REAL[:300]):
        nudged = [(mean + rate * (last - mean), square + rate * (last**2 - square)) for rate in (0, 1e-8)]
        before, after = (a / np.sqrt(b - a**2) if b else 0 for a, b in nudged)
        slopes.append((after - before) / 1e-8 if square else 0)
        mean, square = mean + 0.01 * (last - mean), square + 0.01 * (last**2 - square)
    np.testing.assert_allclose(earned("differential_sharpe", REAL[:300]), np.clip(slopes, -5, 5), atol=1e-4)
    assert not earned("differential_sharpe", bars_of([5] * 9)).any()


def test_a_users_function_is_given_the_outcome():
    rewarded = earned(lambda x: x.log_return - x.turnover - x.drawdown + 10 * x.exposure)
    np.testing.assert_allclose(rewarded, LOG_RETURNS - [1, 0.1, 0.05] + 10)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: 1.0, "numbers of that shape"), (lambda x: None, "numbers"), (lambda x: x.profit * np.nan, "finite")],
)
def test_a_bad_reward_is_refused(function, message):
    with pytest.raises(ConfigError, match=message):
        earned(function)


def test_a_function_is_saved_by_name_and_never_mistaken_for_a_stock_reward():
    def profit(outcome):
        return outcome.turnover

    saved = Market(reward=profit).model_dump(mode="json")
    assert market_from(saved, {"profit": profit}).reward is profit
    without = market_from(saved, {})
    assert without.model_dump(mode="json") == saved
    with pytest.raises(ConfigError, match="custom_objects"):
        earned(without.reward)
