import backtrader as bt
import numpy as np
import pytest

import btprep as bp
from tests.live.agents import DAILY, STOCKS, several, single

HISTORY, LATER = DAILY[:100], DAILY[100:]


class Equity(bt.Analyzer):
    def start(self):
        self.rets = []

    def next(self):
        self.rets.append(self.strategy.broker.getvalue())


def run(agent, feeds, leverage=1024, strategy=bp.AgentStrategy, terms=None, **params):
    cerebro = bt.Cerebro(stdstats=False)
    for name, feed in feeds.items():
        cerebro.adddata(feed if isinstance(feed, bt.DataBase) else bt.feeds.PandasData(dataname=feed), name=name)
    cerebro.broker.setcash(100_000)
    cerebro.broker.setcommission(commission=0.0001, leverage=leverage, **terms or {})
    cerebro.addstrategy(strategy, agent=agent, **params)
    cerebro.addanalyzer(Equity, _name="equity")
    return cerebro.run()[0]


@pytest.mark.parametrize("feed", ["frame", "file"])
def test_with_the_same_cash_and_costs_it_equals_a_backtest(feed, tmp_path):
    LATER.to_csv(path := tmp_path / "bars.csv")
    from_file = bt.feeds.GenericCSVData(dataname=str(path), dtformat="%Y-%m-%d", openinterest=-1)
    strategy = run(single(), {"": LATER if feed == "frame" else from_file}, history=HISTORY)
    result = single().backtest(LATER, HISTORY)
    np.testing.assert_allclose(strategy.analyzers.equity.rets, result.frame.equity, rtol=1e-9)
    assert (strategy.target, strategy.refused) == (result.frame.target.iloc[-1], [])
    assert strategy._trader.time == LATER.index[-1]


@pytest.mark.slow
def test_a_portfolio_keeps_its_rules_and_pays_the_brokers_costs():
    agent = several("portfolio")
    free = {symbol: bars.assign(bp=10.0, width=0.0, rate=0.0) for symbol, bars in STOCKS.items()}
    market = agent.market.model_copy(update={"slippage": 0.0, "interest": 0.0})
    expected = bp.Agent(agent.policy, market).backtest(free).frame.equity
    np.testing.assert_allclose(run(agent, STOCKS).analyzers.equity.rets[-len(expected) :], expected, rtol=1e-9)


def test_a_refused_order_is_reported_even_to_a_subclass_that_takes_the_notices():
    class Mine(bp.AgentStrategy):
        def __init__(self):
            self.margins = 0

        def notify_order(self, order):
            self.margins += order.status == order.Margin

    with pytest.warns(bp.BtprepWarning, match="broker refused") as said:
        strategy = run(single(), {"": LATER}, leverage=1, strategy=Mine)
    assert len(strategy.refused) == strategy.margins > 1
    assert ["leverage=1024" in str(x.message) for x in said] == [True, False]


def test_too_few_bars_get_a_warning():
    with pytest.warns(bp.BtprepWarning, match="made no decision"):
        run(single(), {"": LATER[:5]})


@pytest.mark.parametrize(
    ("agent", "feeds", "options", "message"),
    [
        (lambda: None, {"": LATER}, {}, "needs a trained agent"),
        (single, {"": LATER}, {"terms": {"margin": 100, "mult": 10}}, "futures account"),
        (single, {"a": LATER, "b": LATER}, {}, "Say which to trade"),
        (single, {"a": LATER, "": LATER}, {}, "Name each feed"),
        (lambda: several("pair"), {"ndx": LATER, "oil": LATER}, {}, "needs spx"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused(agent, feeds, options, message):
    with pytest.raises(bp.ConfigError, match=message):
        run(agent(), feeds, **options)


def test_a_futures_account_equals_a_backtest_and_one_with_leverage_is_refused():
    agent = bp.Agent(bp.Rule("sign(close - sma(close, 4))"), bp.Market(multiplier=5, lot=1, fee=0, unit_fee=0.0001))
    feeds, terms = {"": LATER[:40]}, {"mult": 5, "margin": 1}
    found = run(agent, feeds, leverage=1, terms=terms, history=HISTORY).analyzers.equity.rets
    np.testing.assert_allclose(found, agent.backtest(LATER[:40], HISTORY).frame.equity, rtol=1e-9)
    with pytest.raises(bp.ConfigError, match="Give no leverage"):
        run(agent, feeds, terms=terms)
