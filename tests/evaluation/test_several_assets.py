import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from tests.helpers import backend_of, collect, lively, small_agent, small_policy
from tests.market.markets import REAL, THREE, with_cost_columns

RNG = np.random.default_rng(0)
DATES = REAL.index[:400]
SPANS = {"spx": (0, 399), "ndx": (60, 330), "oil": (150, 399)}
STOCKS = {name: with_cost_columns(THREE[name].loc[DATES[a] : DATES[b]], RNG) for name, (a, b) in SPANS.items()}
EVERY_RULE = {
    **{"fee": {"name": "bp", "scale": 1e-5}, "slippage": 1e-3, "spread": "width", "interest": 0.1, "funding": "rate"},
    **{"leverage": 1.5, "lot": 2, "decide_every": 2, "hours": "Mon-Sat 00:00-24:00", "episode_bars": 20},
    **{"stop_loss": 0.02, "take_profit": 0.02, "max_drawdown": 0.6, "max_profit": 5},
}
FEATURES = ["zscore(diff(log(close)), 8)", "zscore(close / spx.close, 8)"]
HOLDINGS = {
    "each": {},
    "portfolio": {"portfolio": True},
    "weights": {"portfolio": True, "continuous": True},
    "pair": {"pair": ["ndx", "spx"], "hedge_ratio": "sma(close / spx.close, 20)"},
}


@pytest.fixture(scope="module")
def agents():
    made = {}

    def agent_for(holding):
        if holding not in made:
            agent = small_agent(small_policy(features=FEATURES), market=bp.Market(**EVERY_RULE, **HOLDINGS[holding]))
            with pytest.warns(bp.BtprepWarning, match="is 0 on all") if holding != "pair" else np.errstate():
                made[holding] = lively(agent, STOCKS)
        return made[holding]

    return agent_for


@pytest.mark.parametrize("holding", ["each", "portfolio", pytest.param("weights", marks=pytest.mark.slow), "pair"])
def test_under_every_rule_an_agent_trades_alike_in_both_engines(agents, holding):
    found = agents(holding).audit(STOCKS)
    for audit in found.values() if holding == "each" else [found]:
        assert audit.agrees, audit
        assert len(audit.simulator.trades) > 10
        assert (audit.simulator.costs.abs().sum() > 0).sum() >= 4
        pd.testing.assert_frame_equal(audit.simulator.trades, audit.backtrader.trades, rtol=1e-9)


def test_each_instrument_is_backtested_on_its_own_dates_as_if_it_were_alone(agents):
    results = agents("each").backtest(STOCKS)
    assert [x.frame.index[-1] for x in results.values()] == [bars.index[-1] for bars in STOCKS.values()]
    alone = agents("each").backtest({name: STOCKS[name] for name in ("oil", "spx")})
    pd.testing.assert_frame_equal(alone["oil"].frame, results["oil"].frame)


def test_an_instrument_with_nothing_to_trade_is_left_out_with_a_warning(agents):
    history, later = bp.split(STOCKS, test=DATES[350])
    with pytest.warns(bp.BtprepWarning, match="Left out ndx"):
        results = agents("each").backtest(later, history)
    assert {name: x.frame.index[0] for name, x in results.items()} == {"spx": DATES[350], "oil": DATES[350]}


def test_nothing_trades_before_an_asset_has_warmed_up_or_on_a_bar_that_it_lacks(agents):
    agent = agents("portfolio")
    trades = agent.backtest(STOCKS).trades
    for symbol, bars in STOCKS.items():
        times = trades.index[trades.symbol == symbol]
        assert len(times)
        assert times.isin(bars.index[agent.policy.warmup :]).all()


@pytest.mark.parametrize("holding", ["portfolio", "pair"])
def test_no_decision_depends_on_a_later_bar_or_on_an_asset_yet_to_list(agents, holding):
    whole = agents(holding).backtest(STOCKS).frame
    for cut in (DATES[140], DATES[333]):
        early = agents(holding).backtest(bp.split(STOCKS, test=cut)[0]).frame
        if cut == DATES[140]:  # buy-and-hold divides its cash among the assets of the test, and oil is not yet one
            early = early.drop(columns="buy_and_hold")
        pd.testing.assert_frame_equal(early, whole.iloc[: len(early)][early.columns], check_freq=False)


def test_a_portfolio_reads_out_each_asset(agents):
    readout = agents("portfolio").read_out(STOCKS)
    assert list(readout.probabilities["oil"]) == [-1, 0, 1]
    assert readout.probabilities["oil"].loc[: DATES[150]].isna().all(axis=None)
    np.testing.assert_allclose(readout.probabilities["oil"].dropna().sum(axis=1), 1, rtol=1e-5)
    assert readout.features["market"].index.equals(readout.encodings["market"].index)


def test_forced_steps_do_not_train_the_policy_and_the_others_start_at_a_ratio_of_one(agents):
    agent = agents("portfolio")
    policy, backend = agent.policy, backend_of(agent, STOCKS)
    source, record = backend.source, collect(backend)
    assert 0.2 < record["forced"].mean() < 0.8
    assert (np.diff(record["bar"]) == 2).all()
    seen = tf.nest.map_structure(tf.constant, source.observations(record))
    with tf.GradientTape(persistent=True) as tape:
        decision, _ = policy.unroll(seen.encodings(policy), seen.observations, seen.recurrent_state)
        forced, chosen = (tf.boolean_mask(decision.log_probs, record["forced"] == x) for x in (True, False))
    np.testing.assert_allclose(decision.log_prob(record["action"]), record["log_prob"], atol=1e-4)
    assert not np.any(tape.gradient(forced, policy.head.kernel))
    assert np.any(tape.gradient(chosen, policy.head.kernel))


def test_a_step_earns_the_sum_over_its_bars_from_the_account_that_its_episode_began_with():
    bars, market = (
        REAL[:200],
        bp.Market(positions=[1, 1 + 1e-12], fee=0, decide_every=3, episode_bars=9, reward="profit"),
    )
    record = collect(backend_of(small_agent(market=market).fit(bars, 0), bars))
    assert record["final"][0].tolist() == [False, False, False, True] * 2
    first = record["bar"][record["start"]]
    expected = (bars.close.to_numpy()[first + 3] - bars.open.to_numpy()[first + 1]) / bars.close.to_numpy()[first]
    np.testing.assert_allclose(record["reward"][record["start"]], expected, rtol=1e-9)


def test_the_oracle_sees_no_further_than_an_instruments_own_training_bars(agents):
    source = backend_of(agents("each"), STOCKS).source
    last = len(STOCKS["spx"]) - 1
    ahead = source.returns_ahead({"bar": np.array([[last - 2, last - 1]])}, steps=1)[0, :, 0]
    np.testing.assert_allclose(ahead, [np.log(STOCKS["spx"].close).diff(2).iloc[-1], np.nan])


@pytest.mark.slow
def test_a_portfolio_resumes_bit_for_bit(tmp_path):
    def new():
        return small_agent(market=bp.Market(portfolio=True, stop_loss=0.01, reward="differential_sharpe"))

    new().fit(STOCKS, 64, progress=False).save(tmp_path)
    resumed, unbroken = bp.load(tmp_path).fit(STOCKS, 64, progress=False), new().fit(STOCKS, 128, progress=False)
    for one, other in zip(resumed.policy.get_weights(), unbroken.policy.get_weights(), strict=True):
        np.testing.assert_array_equal(one, other)


def test_a_pair_whose_features_read_one_leg_gets_a_warning():
    with pytest.warns(bp.BtprepWarning, match="read only ndx.*spx.close"):
        small_agent(market=bp.Market(pair=["ndx", "spx"])).fit(STOCKS, 0)


def test_bars_that_lack_an_instrument_that_the_features_read_are_refused(agents):
    with pytest.raises(bp.DataError, match=r"'spx\.close', a column of another instrument"):
        agents("each").backtest(STOCKS["oil"])
