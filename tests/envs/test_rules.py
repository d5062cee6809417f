"""Every rule of the market holds in both environments, on real bars, as it does in a backtest."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from btprep import Column, Market, synthetic
from tests.envs.playing import (
    BACKTRADER,
    BOTH,
    FLAT,
    LONG,
    SHORT,
    TRADING,
    assert_alike,
    from_the_top,
    make,
    play,
    random_actions,
)
from tests.market import markets
from tests.market.markets import REAL, THREE, bars_of, with_cost_columns

CRASH = with_cost_columns(REAL.loc["2008-08":"2008-12"], np.random.default_rng(0))
HOURLY = CRASH.set_axis(pd.date_range("2024-03-08", periods=len(CRASH), freq="h", tz="UTC"))
# One lists late, one is delisted, and one has holidays of its own.
RAGGED = {
    "spx": REAL.loc["2001-08-20":"2001-12"],
    "ndx": THREE["ndx"].loc["2001-08":"2001-11"],
    "oil": THREE["oil"].loc["2001-08":"2001-12"],
}
COLUMNS = {"fee": Column(name="bp", scale=1e-4), "spread": "width", "funding": "rate"}

CASES = {
    "defaults": (CRASH, {}),
    "costs": (CRASH, {"fee": 0.001, "slippage": 0.002, "spread": 0.5, "interest": 0.1, "funding": 0.0003}),
    "cost columns": (CRASH, COLUMNS | {"reward": "profit"}),
    "leverage and lots": (CRASH, {"leverage": 2, "lot": 10, "reward": "differential_sharpe"}),
    "every third bar": (CRASH, {"decide_every": 3, "stop_loss": 0.01, "take_profit": 0.02, "reward": "drawdown"}),
    "hours": (HOURLY, {"hours": "Mon-Fri 08:00-16:00 America/New_York"}),
    "continuous": (CRASH, {"continuous": True, "positions": [-0.5, 2], "reward": lambda x: x.profit - x.turnover}),
    "a drawdown limit": (CRASH, {"max_drawdown": 0.1}),
    "a limit between decisions": (CRASH, {"max_drawdown": 0.1, "decide_every": 4}),
    "portfolio": (RAGGED, {"portfolio": True, "interest": 0.05}),
    "weights": (RAGGED, {"portfolio": True, "continuous": True, "decide_every": 2}),
    "pair": (RAGGED, {"pair": ["spx", "oil"], "hedge_ratio": 30, "stop_loss": 0.02}),
}
cases = pytest.mark.parametrize(("bars", "rules"), CASES.values(), ids=CASES)


@cases
def test_both_environments_give_the_same_steps(bars, rules):
    envs = [make(name, bars, rules | {"episode_bars": 40}, window=5) for name in BOTH]
    for seed in range(2):
        assert_alike(*(play(env, random_actions(env.action_space, 40, seed), seed=seed) for env in envs))


@cases
@pytest.mark.parametrize("name", BOTH)
def test_equity_is_that_of_a_backtest_in_backtrader(name, bars, rules):
    env, market = make(name, bars, rules), Market(**rules)
    actions = np.array(random_actions(env.action_space, 200))
    steps = from_the_top(env, actions)
    low, high = min(market.positions), max(market.positions)
    positions = np.interp(actions, [-1, 1], [low, high]) if market.continuous else np.take(market.positions, actions)
    if market.pair:  # it waits for its later leg
        bars = {symbol: own.loc["2001-08-20":] for symbol, own in bars.items()}
    backtest = markets.trade(market, bars, positions.repeat(market.decide_every, axis=0), markets.backtrader)

    equity = backtest.frame.equity.tz_localize(None)
    seen = pd.Series({step.info["time"]: step.info["equity"] for step in steps})
    np.testing.assert_allclose(seen, equity[seen.index], rtol=1e-9)
    assert seen.nunique() > 3
    assert steps[-1].terminated == ("max_drawdown" in rules) != steps[-1].truncated
    if steps[-1].terminated:
        assert seen.iloc[-1] == pytest.approx(equity.iloc[-1], rel=1e-9)
    if market.reward == "log_return":
        np.testing.assert_allclose([step.reward for step in steps[1:]], np.diff(np.log(seen)), atol=1e-12)


MORE_CASES = CASES | {
    "symbols": (RAGGED, {"episodes": "recent"}),
    "resting exits": (CRASH, {"intrabar": True, "stop_loss": 0.02, "take_profit": 0.03, "trailing_stop": 0.025}),
    "limit orders": (CRASH, {"limit_offset": 0.005, "maker_fee": 0, "intrabar": True, "stop_loss": "atr(5) / close"}),
    "sizing": (CRASH, {"target_volatility": 0.2, "multiplier": 5, "unit_fee": 0.5, "lot": 1, "cash": 1e6}),
}


@pytest.mark.parametrize(("bars", "rules"), MORE_CASES.values(), ids=MORE_CASES)
def test_a_batch_steps_as_its_environments_do_apart(bars, rules):
    settings = {"bars": bars, "market": Market(**rules, episode_bars=12), "window": 4}
    batched, apart = (gym.make_vec(TRADING, 3, mode, **settings) for mode in ("vector_entry_point", "sync"))
    assert batched.observation_space == apart.observation_space
    assert batched.action_space == apart.action_space
    outputs = [[env.reset(seed=5), *map(env.step, random_actions(env.action_space, 30))] for env in (batched, apart)]
    for *_, info in outputs[1]:
        info["time"] = info["time"].astype(outputs[0][0][1]["time"].dtype)
    assert_alike(*outputs)
    assert np.sum([step[2] | step[3] for step in outputs[0][1:]]) >= 6


@pytest.mark.parametrize("name", BOTH)
class TestWhereBacktraderAloneGoesWrong:
    @pytest.mark.parametrize(("opening", "fee"), [(101, 0), (100, 0.001)])
    def test_an_all_in_order_fills_despite_a_gap_or_a_fee(self, name, opening, fee):
        env = make(name, bars_of([100, opening, opening]), {"cash": 1000, "fee": fee})
        info = from_the_top(env, [LONG])[-1].info
        assert (info["size"][0], info["equity"]) == pytest.approx((10, 1000 - 1000 * fee))

    def test_a_short_is_capped_by_the_positions(self, name):
        steps = from_the_top(make(name, bars_of([100, 100, 102, 102]), {"cash": 1000, "fee": 0}), [SHORT] * 3)
        assert [step.info["size"][0] for step in steps] == [0, -10, -10, -10]
        assert steps[-1].info["equity"] == pytest.approx(980)

    def test_ruin_terminates(self, name):
        env = make(name, bars_of([100, 100, 102, 102, 102]), {"cash": 1000, "fee": 0, "leverage": 100})
        *_, last = steps = from_the_top(env, [SHORT] * 4)
        assert (len(steps), last.terminated, last.truncated) == (3, True, False)
        assert last.info["equity"] == pytest.approx(-1000)
        assert last.observation in env.observation_space

    def test_a_ruined_short_is_closed_with_no_cash_to_do_it(self, name):
        env = make(
            name, bars_of([100, 100, 250, 260, 900]), {"cash": 1000, "fee": 0, "reward": "profit", "margin": None}
        )
        last = from_the_top(env, [SHORT] * 4)[-1]
        assert (last.terminated, last.info["size"][0]) == (True, 0)
        assert (last.info["equity"], last.reward) == pytest.approx((-600, -1.6))

    def test_the_exit_waits_for_an_asset_that_lacks_a_bar_but_not_for_one_that_has_ended(self, name):
        flat = bars_of([100, 100, 100, 100, 100, 110, 900])
        bars = {"a": bars_of([100, 100, 500, 500, 500, 500, 500]), "b": flat.drop(flat.index[3:5]), "c": flat[:3]}
        market = {"cash": 300, "fee": 0, "portfolio": True, "margin": None}
        last = from_the_top(make(name, bars, market), [[SHORT] * 3] * 6)[-1]
        assert (last.terminated, last.info["time"], last.info["size"].tolist()) == (True, flat.index[5], [0, 0, -1])
        assert last.info["equity"] == pytest.approx(300 - 400 - 10)

    def test_ruin_on_the_last_bar_still_terminates(self, name):
        assert from_the_top(make(name, bars_of([100, 100, 250])), [SHORT] * 2)[-1].terminated


def test_the_observation_tells_when_the_agent_has_no_say():
    bars = bars_of([10.0] * 8, times=pd.date_range("2024-01-01 07:00", periods=8, freq="h"))
    steps = from_the_top(make(TRADING, bars, {"hours": "08:00-13:00"}), [LONG] * 7)
    assert [step.observation["in_hours"][0] for step in steps] == [0, 1, 1, 1, 0, 0, 0, 0]
    assert [step.info["size"][0] > 0 for step in steps] == [0, 0, 1, 1, 1, 0, 0, 0]


def starts(bars, rules, count=200, **settings):
    env = make(TRADING, bars, rules, **settings)
    env.reset(seed=0)
    return pd.DataFrame([env.reset()[1] for _ in range(count)])


def test_episodes_are_whole_where_the_bars_allow():
    bars = synthetic.random_walk(60)
    assert set(starts(bars, {"episode_bars": 20}, 400, window=11).time) == set(bars.index[10:40])
    assert set(starts(bars, {"episode_bars": 1000}, 400).time) == set(bars.index[:30])


def test_recent_episodes_start_later():
    bars = synthetic.random_walk(1000)
    assert (starts(bars, {"episodes": "recent", "episode_bars": 5}).time > bars.index[500]).mean() > 0.7


@pytest.mark.parametrize("name", BOTH)
def test_ordered_episodes_follow_on_and_a_seed_takes_them_back(name):
    bars = synthetic.random_walk(31)
    env = make(name, bars, {"episodes": "ordered", "episode_bars": 10})
    episodes = [play(env, [FLAT] * 99, seed=seed) for seed in (0, None, None, None, 0)]
    rows = [[bars.index.get_loc(steps[n].info["time"]) for n in (0, -1)] for steps in episodes]
    assert rows == [[0, 10], [10, 20], [20, 30], [0, 10], [0, 10]]


@pytest.mark.parametrize("name", BOTH)
def test_no_episode_crosses_a_long_gap(name):
    env = make(name, CRASH, {"max_gap": "2D"})
    for seed in range(10):
        steps = play(env, [FLAT] * 99, seed=seed)
        assert steps[-1].truncated
        assert np.diff([step.info["time"] for step in steps]).max() <= np.timedelta64(2, "D")


def test_every_instrument_has_episodes_however_short_it_is():
    several = {"long": REAL[:300], "short": REAL[-60:], "too short": REAL[:3]}
    assert set(starts(several, {}, window=5).symbol) == {"long", "short"}


@pytest.mark.parametrize("name", BOTH)
def test_an_episode_keeps_to_its_instrument(name):
    steps = play(make(name, RAGGED, window=3), [LONG] * 999, options={"symbol": "ndx", "start": "2001-11-03"})
    own = RAGGED["ndx"].loc["2001-11-05":]
    assert [step.observation["bars"][-1, 3] for step in steps] == own.close.tolist()
    assert {step.info["symbol"] for step in steps} == {"ndx"}


def test_backtrader_is_what_keeps_the_account():
    env = make(BACKTRADER, CRASH)
    last = from_the_top(env, [LONG, SHORT, SHORT])[-1]
    broker = env.unwrapped.strategy.broker
    assert broker.getposition(env.unwrapped.strategy.data).size == last.info["size"][0] < 0
    assert broker.getvalue() == pytest.approx(last.info["equity"], rel=1e-12)
