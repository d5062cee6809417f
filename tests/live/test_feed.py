"""Feeds as they really are: with candles that are forming, and bars that are revised, restated, missing or wrong."""

import json
import os

import numpy as np
import pandas as pd
import pytest

import btprep as bp
from btprep.data.io.options import ReadOptions
from btprep.live.predicting import Predictor
from tests.live.agents import DAILY, STOCKS
from tests.live.feeds import HOURLY, NEW, PAST, RULE, run, scaled, set_clock, silence, trend
from tests.storage.test_first_release import ASSETS, RELEASE

MINUTE, HOUR = pd.Timedelta("1min"), pd.Timedelta("1h")
STATE = "--state", "state", "--skip-seen"


def times(answers):
    return pd.DatetimeIndex([answer["time"] for answer in answers]).tolist()


@pytest.fixture
def trader():
    trader = trend().live().warm_up(PAST)
    run(trader, NEW[:50])
    assert trader.held
    return trader


@pytest.fixture
def clean():
    return run(trend().live().warm_up(PAST), NEW)


@pytest.mark.parametrize("piped", [False, True])
def test_a_forming_candle_is_held_back_and_answered_once_it_has_closed(predict, monkeypatch, clean, piped):
    def download(bars, *more):
        return predict(*STATE, *more, stdin=bars) if piped else predict(bars, *STATE, *more)

    forming = NEW[:1].assign(close=NEW.open.iloc[0])
    set_clock(monkeypatch, NEW.index[0] + 20 * MINUTE)
    _, answers, said = download(pd.concat([PAST[-5:], forming]), "--history", pd.concat([PAST, forming]))
    assert answers == []
    assert f"{NEW.index[0].isoformat()} is held back" in said
    set_clock(monkeypatch, NEW.index[1] + 20 * MINUTE)
    (answer,) = download(HOURLY[395:402])[1]
    assert (answer["time"], answer["wanted"]) == (NEW.index[0].isoformat(), clean.wanted.iloc[0])
    _, answers, said = download(NEW[:2], "--all-closed")
    assert (times(answers), said) == ([NEW.index[1]], "")


def test_a_candle_that_was_forming_when_its_file_was_written_is_held_back_later_too(predict, tmp_path):
    NEW[:3].to_csv(path := tmp_path / "old.csv")
    os.utime(path, (0, (NEW.index[2] + 59 * MINUTE).timestamp()))
    assert times(predict(path)[1]) == NEW.index[:2].tolist()


def test_of_a_streams_updates_to_one_candle_the_last_is_answered(monkeypatch, clean):
    def stream():
        set_clock(monkeypatch, NEW.index[0] + 20 * MINUTE)
        yield pd.concat([NEW[:1].assign(close=NEW.open.iloc[0]), NEW[:1]]).to_csv().encode()
        set_clock(monkeypatch, NEW.index[1] + MINUTE)
        yield NEW[1:2].to_csv(header=False).encode()

    lines = []
    with pytest.warns(bp.BtprepWarning, match="held back"):
        Predictor(trend().live().warm_up(PAST), None, ReadOptions(), False, lines.append).run_pipe(stream())
    assert [json.loads(x)["wanted"] for x in lines] == clean.wanted[:1].tolist()


def test_within_a_day_a_forming_candle_with_no_zone_only_gets_a_warning(monkeypatch):
    bars = HOURLY[:40].tz_localize(None)
    agent = bp.Agent(trend().policy, trend().market).fit(bars)
    set_clock(monkeypatch, bars.index[-1] + 20 * MINUTE)
    for all_closed in (False, True):
        trader = agent.live(all_closed=all_closed).warm_up(bars[:-1])
        with silence() if all_closed else pytest.warns(bp.BtprepWarning, match="may still be forming"):
            assert run(trader, trader.unseen(bars)).index.tolist() == [bars.index[-1]]


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_todays_daily_bar_is_held_back_until_its_day_is_over_or_it_is_said_to_be_closed(predict, monkeypatch, zone):
    bars = DAILY[:40].tz_localize(zone)
    agent, today = bp.Agent(trend().policy, trend().market).fit(bars), bars.index[-1]
    set_clock(monkeypatch, today + 23 * HOUR)
    trader = agent.live().warm_up(bars[:-2])
    trader.step(bars.iloc[-2])
    with pytest.warns(bp.BtprepWarning, match="is held back"):
        assert (len(trader.unseen(bars)), trader.step(bars.iloc[-1]), trader.order) == (0, None, 0)
    with pytest.warns(bp.BtprepWarning, match="is held back"):
        assert trader.warm_up(bars[-1:]).time == bars.index[-2]
    for given, stdin in (([bars[-2:]], ""), ([], bars[-2:])):
        assert times(predict(*given, stdin=stdin, agent=lambda: agent)[1]) == [bars.index[-2]]
    assert agent.live(all_closed=True).warm_up(bars).time == today
    set_clock(monkeypatch, today + 24 * HOUR)
    assert trader.step(bars.iloc[-1]) == agent.backtest(bars).frame.target.iloc[-1]


def test_the_end_of_the_markets_hours_closes_a_daily_bar(monkeypatch):
    trader = bp.Agent(bp.Rule(RULE), bp.Market(hours="09:30-16:00")).fit(DAILY[:40]).live()
    set_clock(monkeypatch, DAILY.index[39] + 15 * HOUR)
    with pytest.warns(bp.BtprepWarning, match="T16:00"):
        assert len(trader.unseen(DAILY[:40])) == 39
    set_clock(monkeypatch, DAILY.index[39] + 16 * HOUR)
    assert len(trader.unseen(DAILY[:40])) == 40


@pytest.mark.parametrize("ahead", [HOUR, 365 * 24 * HOUR])
def test_a_bar_from_the_future_is_refused_and_changes_nothing(predict, monkeypatch, trader, ahead):
    set_clock(monkeypatch, NEW.index[52])
    wrong, before = NEW[52:53].shift(freq=ahead), trader._stepper.packed.copy()
    for way_in in (trader.step, trader.warm_up, trader.unseen, trend().live(all_closed=True).step):
        with pytest.raises(bp.DataError, match="starts in the future"):
            way_in(wrong)
    np.testing.assert_array_equal(trader._stepper.packed, before)
    predict(NEW[:50], *STATE, "--history", PAST)
    for given, stdin in (([wrong], ""), ([], wrong)):
        status, answers, said = predict(*given, *STATE, stdin=stdin)
        assert (status, answers, "in the future" in said) == (2, [], True)
    assert times(predict(pd.concat([NEW[:52], wrong]), *STATE, "--bad-bars", "drop")[1]) == NEW.index[50:52].tolist()
    assert len(trend().backtest(NEW.shift(freq=100 * 365 * 24 * HOUR)).frame) > 100


def test_a_time_with_no_zone_may_be_fourteen_hours_ahead(monkeypatch):
    bars = NEW.tz_localize(None)
    set_clock(monkeypatch, bars.index[0])
    trader = trend().live()
    trader.step(bars.iloc[14])
    with pytest.raises(bp.DataError, match="starts in the future"):
        trader.step(bars.iloc[15])


def test_the_end_of_the_markets_hours_closes_a_bar(monkeypatch):
    trader = bp.Agent(bp.Rule(RULE), bp.Market(hours="00:00-16:30 UTC")).fit(PAST).live()
    bars = HOURLY[:17]
    set_clock(monkeypatch, bars.index[-1] + 29 * MINUTE)
    with pytest.warns(bp.BtprepWarning, match="from 2023-01-02T16:30"):
        assert len(trader.unseen(bars)) == 16
    set_clock(monkeypatch, bars.index[-1] + 31 * MINUTE)
    assert len(trader.unseen(bars)) == 17


@pytest.mark.parametrize(("ratio", "named"), [(0.5, "0.5 times.* 2 units"), (10, "10 times"), (2 / 3, " 1.5 units")])
def test_a_split_is_refused_and_restating_carries_the_account_over(trader, clean, ratio, named):
    restated, before = scaled(HOURLY, ratio).round(4), trader._stepper.packed.copy()
    for given in (lambda: trader.unseen(restated[440:460]), lambda: trader.step(restated.iloc[449])):
        with pytest.raises(bp.DataError, match=f"{named}.*restate"):
            given()
    np.testing.assert_array_equal(trader._stepper.packed, before)
    with silence():
        found = run(trader, trader.restate(restated).restate(restated).unseen(restated))
    pd.testing.assert_frame_equal(found, (clean * [1, 1 / ratio, 1])[50:], rtol=1e-4, check_freq=False)


@pytest.mark.parametrize("piped", [False, True])
def test_the_command_refuses_a_split_and_says_how_to_go_on(predict, clean, piped):
    def download(bars, *more):
        return predict(*STATE, *more, stdin=bars) if piped else predict(bars, *STATE, *more)

    download(NEW[:50], "--history", PAST)
    halved = scaled(HOURLY, 0.5)
    status, answers, said = download(halved[440:460], "--bad-bars", "drop")
    assert (status, answers, "0.5 times" in said, "--restate" in said) == (2, [], True, True)
    assert "0.5 times" in predict(*STATE, "--history", halved[:455])[2]
    answers = download(halved[440:460], "--restate", halved[:450])[1]
    np.testing.assert_allclose([x["equity"] for x in answers], clean.equity[50:60])
    assert download(halved[440:460], "--restate", halved[:450])[:2] == (0, [])  # as after a kill


def test_an_agent_that_takes_over_after_a_split_is_refused_too(trader, clean):
    heir, halved = trend().live(take_over=trader), scaled(HOURLY, 0.5)
    with pytest.raises(bp.DataError, match=r"0\.5 times"):
        heir.warm_up(halved[:450])
    np.testing.assert_allclose(run(heir.restate(halved), halved[450:]).equity, clean.equity[50:])


def test_a_released_state_notices_a_split_in_one_asset_by_its_last_close():
    trader = bp.load(RELEASE / "portfolio").live(RELEASE / "portfolio.state")
    first = next(iter(ASSETS))
    with silence():
        trader.unseen(ASSETS)
    with pytest.raises(bp.DataError, match=f"bars of {first} .* 0.5 times"):
        trader.unseen(ASSETS | {first: scaled(ASSETS[first], 0.5)})


@pytest.mark.parametrize(("rows", "message"), [(np.s_[448:], "need 3 to warm up"), (np.s_[:449], "lacks the trader's")])
def test_a_restated_history_that_is_too_short_is_refused(trader, rows, message):
    with pytest.raises(bp.DataError, match=message):
        trader.restate(scaled(HOURLY, 0.5)[rows])


def test_a_revised_bar_gets_one_warning_with_its_time_across_restarts(predict):
    predict(NEW[:50], *STATE, "--history", PAST)
    revised = NEW.assign(high=NEW.high.mask(NEW.index == NEW.index[45], 150))
    for given, stdin in (([], revised[40:55]), ([revised[40:60]], "")):
        status, answers, said = predict(*given, *STATE, stdin=stdin)
        assert (status, len(answers)) == (0, 5)
        assert (f"the high at {NEW.index[45].isoformat()} was" in said) == (not given)


def test_an_adjustment_for_a_dividend_is_only_a_revision_and_a_volume_that_nothing_reads_is_none(trader):
    with silence():
        trader.unseen(NEW.assign(volume=7.0).astype("float32"))
    with pytest.warns(bp.BtprepWarning, match="50 bars came again"):
        assert len(trader.unseen(scaled(NEW, 0.99))) == len(NEW) - 50


def test_a_split_that_is_not_restated_gets_a_warning(trader):
    with pytest.warns(bp.BtprepWarning, match="If that is a split"):
        trader.step(scaled(NEW, 0.5).iloc[50])


@pytest.mark.parametrize("agent", [trend, lambda: bp.Agent(trend().policy, trend().market)], ids=["fitted", "new"])
def test_a_hole_gets_a_warning_with_its_time_and_count(agent):
    trader = agent().live().warm_up(PAST)
    with pytest.warns(bp.BtprepWarning, match="01-18T19:00.* comes after .* with 3 bars missing"):
        trader.step(NEW.iloc[3])
    with pytest.warns(bp.BtprepWarning, match="with 1 bar missing"):
        trader.warm_up(NEW[4:20].drop(NEW.index[9]))


def test_a_time_with_no_zone_cannot_follow_hours_that_had_one(trader):
    with pytest.raises(bp.DataError, match="has no zone, unlike"):
        trader.step(NEW.tz_localize(None).iloc[50])


@pytest.mark.parametrize("zone", ["Asia/Kolkata", "America/New_York"])
def test_a_trader_whose_days_were_stamped_in_utc_goes_on_from_their_dates(predict, tmp_path, zone):
    days = DAILY[:40].tz_localize(zone)
    agent = bp.Agent(trend().policy, trend().market).fit(days)
    agent.live().warm_up(days[:30].tz_convert("UTC")).save(tmp_path / "state")
    assert len(agent.live(tmp_path / "state").unseen(days)) == 10
    for given, stdin, rows in (([days[25:35]], "", np.s_[30:35]), ([], days[25:], np.s_[35:])):
        assert times(predict(*given, *STATE, stdin=stdin, agent=lambda: agent)[1]) == days.index[rows].tolist()


def test_one_asset_that_falls_silent_is_named():
    bars = {"a": HOURLY, "b": scaled(HOURLY, 2)}
    trader = trend().live().warm_up({symbol: x[:400] for symbol, x in bars.items()})
    trader.step({"a": NEW.iloc[0]})
    with pytest.warns(bp.BtprepWarning, match="bar of b .* 1 bar missing"):
        trader.step({symbol: x.iloc[401] for symbol, x in bars.items()})


def test_a_bad_tick_gets_the_same_error_by_every_way_in(predict, tmp_path):
    bad = NEW[:30].assign(open=NEW.open.mask(NEW.index == NEW.index[20], NEW.low / 3))
    bad.to_csv(tmp_path / "bad.csv")
    rule = "but that is far outside the bar's low and high"
    for way_in in (
        lambda: bp.read_bars(tmp_path / "bad.csv"),
        lambda: bp.read_bars(bad),
        lambda: trend().backtest(bad),
        lambda: trend().backtest(STOCKS | {"bad": bad.tz_localize(None)}),
        lambda: trend().live().warm_up(bad),
        lambda: run(trend().live(), bad),
    ):
        with pytest.raises(bp.DataError, match=f"open .*{rule}"):
            way_in()
    assert rule in predict(stdin=bad)[2]


def test_a_frame_with_its_columns_mixed_up_is_refused():
    bars = NEW.assign(high=NEW.high + 0.1)
    with pytest.raises(bp.DataError, match="may be mislabelled"):
        bp.split(bars.assign(open=bars.high, high=bars.open))
