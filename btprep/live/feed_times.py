"""What a backtrader feed's stamps and status mean: when its latest bar began, and whether that bar is news."""

import datetime as dt
import time as clock

import backtrader as bt
import pandas as pd

from btprep.data.calendar import DAY
from btprep.errors import ConfigError

END_OF_DAY = dt.time(23, 59, 59, 999_000)  # backtrader's readers put a daily bar just after this
FRESH_BARS = 3  # since its stamp, within which a bar is live though its feed has not said so
_SECONDS = {bt.TimeFrame.MicroSeconds: 1e-6, bt.TimeFrame.Seconds: 1, bt.TimeFrame.Minutes: 60}
_PERIODS = {bt.TimeFrame.Weeks: "W", bt.TimeFrame.Months: "M", bt.TimeFrame.Years: "Y"}


def is_live(feed: bt.DataBase) -> bool:
    return bool(_source(feed).islive())


def resampler_of(feed: bt.DataBase) -> bt.Resampler | None:
    return next((x for x, *_ in feed._filters if isinstance(x, bt.Resampler)), None)


def is_backfill(feed: bt.DataBase, bar_seconds: float) -> bool:
    """Whether the latest bar is an old one, which a live feed sends as it connects."""
    source = _source(feed)
    if not source.islive() or source._laststatus == source.LIVE:
        return False
    age = clock.time() - pd.Timestamp(bt.num2date(feed.datetime[0])).timestamp()
    return source._laststatus == source.DELAYED or age > FRESH_BARS * bar_seconds


def start_of_bar(
    feed: bt.DataBase, zoned: bool, bar_seconds: float, times_at_end: bool, previous: pd.Timestamp | None
) -> pd.Timestamp:
    """When the latest bar began: in UTC if `zoned`, and otherwise on the feed's own clock, as training bars would be.

    backtrader holds every stamp in UTC, whatever zone it was given in or is shown in.
    """
    zone = _source(feed)._tzinput or feed._tz or dt.UTC
    stamp = pd.Timestamp(bt.num2date(feed.datetime[0]), tz="UTC")
    stamp, exact = stamp.tz_convert(zone), stamp.round("ms").tz_convert(zone)  # its floats are not exact
    resampler = resampler_of(feed)
    daily = resampler.p.timeframe >= bt.TimeFrame.Days if resampler else bar_seconds >= DAY

    def shown(time: pd.Timestamp) -> pd.Timestamp:
        return time.tz_convert("UTC") if zoned else time.tz_localize(None)

    if resampler and resampler.p.timeframe in _SECONDS:
        size = pd.Timedelta(seconds=_SECONDS[resampler.p.timeframe] * resampler.p.compression)
        start = _start_of_resampled(exact, size, resampler.p)
        # With rightedge=False, the feed's very last bar alone has its left edge for a stamp.
        return shown(start + size if shown(start) == previous and not resampler.p.rightedge else start)
    # These stamp a day with the end of its session, which in some zones rounds to the next midnight.
    at_its_end = resampler.p.timeframe == bt.TimeFrame.Days if resampler else _is_a_daily_file(feed)
    if stamp.time() > END_OF_DAY or (daily and (resampler or at_its_end or stamp.time() == feed.p.sessionend)):
        day = (stamp.tz_localize(None) - pd.Timedelta(milliseconds=int(at_its_end))).normalize()
        if resampler and resampler.p.timeframe in _PERIODS:
            day = (day.to_period(_PERIODS[resampler.p.timeframe]) - (resampler.p.compression - 1)).start_time
        return shown(day.tz_localize(zone, nonexistent="shift_forward", ambiguous=True))
    if times_at_end and not bar_seconds:
        raise ConfigError("times_at_end needs the size of the bars, but the agent has met none. Give it history.")
    return shown(exact - pd.Timedelta(seconds=bar_seconds * times_at_end))


def _start_of_resampled(stamp: pd.Timestamp, size: pd.Timedelta, settings: bt.AutoInfoClass) -> pd.Timestamp:
    """A resampled bar has the stamp of its right edge, or of the last bar in it. Edges are counted from midnight."""
    if not settings.bar2edge:
        return stamp - size
    if not (settings.rightedge and settings.adjbartime):
        stamp += settings.boundoff * size / settings.compression
    wall = stamp.tz_localize(None)
    return stamp - ((wall - wall.normalize()) % size or size)


def _is_a_daily_file(feed: bt.DataBase) -> bool:
    return isinstance(feed, bt.CSVDataBase) and feed._timeframe >= bt.TimeFrame.Days


def _source(feed: bt.DataBase) -> bt.DataBase:
    """A feed that is added twice, as to resample it, is a clone that knows nothing of the connection."""
    return _source(feed.data) if feed._clone else feed
