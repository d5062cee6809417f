"""`AgentStrategy` on feeds that are live, zoned or resampled."""

import functools

import backtrader as bt
import dateutil.tz
import numpy as np
import pandas as pd
import pytest

import btprep as bp
from tests.live.feeds import HOURLY, NEW, PAST, RULE, silence, trend

NEW_YORK = dateutil.tz.gettz("America/New_York")  # backtrader cannot take the standard library's zones
MERGE = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}


class Noting(bp.AgentStrategy):
    def __init__(self):
        self.targets, self.ordered_at = {}, []

    def next(self):
        super().next()
        self.targets[self._trader.time] = self.target

    def order_target_size(self, *arguments, **terms):
        self.ordered_at.append(len(self))
        return super().order_target_size(*arguments, **terms)


class Live(bt.feeds.PandasData):
    params = (("statuses", None),)

    def islive(self):
        return True

    def _load(self):
        if (status := self.p.statuses.get(len(self) - 1)) is not None:
            self.put_notification(status)
        return super()._load()


def run(agent, feed, resample=None, **params):
    cerebro = bt.Cerebro(stdstats=False)
    cerebro.resampledata(feed, **resample) if resample else cerebro.adddata(feed)
    cerebro.broker.setcommission(commission=agent.market.fee, leverage=1024)
    cerebro.addstrategy(Noting, agent=agent, **params)
    return cerebro.run()[0]


def assert_as_backtest(strategy, agent, bars):
    expected = agent.backtest(bars).frame.target
    assert list(strategy.targets) == bars.index.tolist()
    assert [strategy.targets[time] for time in expected.index] == expected.tolist()
    assert expected.nunique() == 3


@functools.cache
def in_hours(zoned):
    market = bp.Market(hours="09:00-16:00" + " America/New_York" * zoned)
    return bp.Agent(bp.Rule(RULE), market).fit(PAST if zoned else PAST.tz_localize(None))


@pytest.mark.parametrize("first", [Live.DELAYED, Live.CONNECTED])
def test_no_order_is_placed_on_a_backfill_even_after_a_lost_connection(first):
    feed = Live(dataname=HOURLY[380:480], statuses={0: first, 39: Live.LIVE, 60: Live.DELAYED, 80: Live.LIVE})
    with silence():
        strategy = run(trend(), feed, history=PAST)
    assert strategy.ordered_at[0] == 40
    assert not [at for at in strategy.ordered_at if 60 < at <= 80]
    expected = trend().backtest(HOURLY[:480]).frame.target[-20:]
    assert [strategy.targets[time] for time in expected.index] == expected.tolist()


def test_a_feed_that_never_goes_live_gets_a_warning():
    with pytest.warns(bp.BtprepWarning, match="never went live"):
        assert run(trend(), Live(dataname=NEW[:20], statuses={})).ordered_at == []


@pytest.mark.parametrize("zoned", [True, False])
def test_a_feed_with_a_zone_keeps_the_hours_of_a_backtest(zoned):
    local = NEW[:80].tz_convert(NEW_YORK)
    strategy = run(in_hours(zoned), bt.feeds.PandasData(dataname=local, tz=NEW_YORK))
    assert_as_backtest(strategy, in_hours(zoned), NEW[:80] if zoned else local.tz_localize(None))


@pytest.mark.parametrize(
    ("stamped_at_end", "settings"),
    [(True, {}), (True, {"rightedge": False}), (False, {"boundoff": 1}), (False, {"boundoff": 1, "rightedge": False})],
)
def test_a_resampled_bar_has_the_time_of_its_start(stamped_at_end, settings):
    minutes = bp.synthetic.autocorrelated(40 * 60 - 30)
    minutes = minutes[np.arange(len(minutes)) % 300 != 299]  # some hours lack the bar on their edge
    given = minutes.shift(int(stamped_at_end), "min")
    feed = bt.feeds.PandasData(dataname=given, timeframe=bt.TimeFrame.Minutes)
    strategy = run(in_hours(False), feed, {"timeframe": bt.TimeFrame.Minutes, "compression": 60} | settings)
    assert_as_backtest(strategy, in_hours(False), minutes.resample("h").agg(MERGE))


def test_a_feed_may_stamp_each_bar_with_its_end():
    strategy = run(in_hours(True), bt.feeds.PandasData(dataname=NEW[:80].shift(1, "h")), times_at_end=True)
    assert_as_backtest(strategy, in_hours(True), NEW[:80])


def test_days_in_a_zone_have_their_own_dates_from_a_resampler_or_a_file(tmp_path):
    local = HOURLY.tz_convert(NEW_YORK).between_time("09:00", "15:00")
    days = local.tz_localize(None).resample("D").agg(MERGE)
    feed = bt.feeds.PandasData(dataname=local, timeframe=bt.TimeFrame.Minutes, tz=NEW_YORK)
    agent = bp.Agent(trend().policy, trend().market).fit(days)
    assert pd.DatetimeIndex(run(agent, feed, {"timeframe": bt.TimeFrame.Days}).targets).equals(days.index)
    days.to_csv(path := tmp_path / "days.csv")
    feed = bt.feeds.GenericCSVData(dataname=str(path), dtformat="%Y-%m-%d", openinterest=-1, tz=NEW_YORK)
    assert pd.DatetimeIndex(run(agent, feed).targets).equals(days.index)


def test_a_bar_on_which_a_real_broker_reports_no_equity_gets_no_order_and_halts_nothing(monkeypatch):
    getvalue = bt.BackBroker.getvalue

    def down_on_one_bar(broker, *arguments):
        return 0.0 if len(broker.cerebro.datas[0]) == 10 else getvalue(broker, *arguments)

    monkeypatch.setattr(bt.BackBroker, "getvalue", down_on_one_bar)
    monkeypatch.setattr(bt.brokers, "BackBroker", type(None))  # so that it passes for a real one
    with pytest.warns(bp.BtprepWarning, match="No order is placed .* equity is 0"):
        strategy = run(trend(), bt.feeds.PandasData(dataname=NEW[:30]), history=PAST)
    assert 10 not in strategy.ordered_at
    assert strategy.target == trend().backtest(NEW[:30], PAST).frame.target.iloc[-1] != 0
