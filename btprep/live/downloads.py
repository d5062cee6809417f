"""Reads the price files of `btprep predict`, and finds whether they hold anything new. It needs no TensorFlow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from btprep.data.bar_rules import COLUMNS
from btprep.data.calendar import DAY, like_last_day
from btprep.data.instruments import Instruments, all_times, as_instruments, is_lone
from btprep.data.io.files import find_files
from btprep.data.io.format import Format
from btprep.data.io.options import ReadOptions
from btprep.data.io.reader import read_series
from btprep.errors import DataError, warn
from btprep.live.recent import RecentBars, rows_of
from btprep.live.saving import SavedState


class Download(NamedTuple):
    """The bars that some price files hold, and how they were read."""

    instruments: Instruments
    formats: tuple[Format, ...]  # to read the next download with
    given: set[str]  # the columns that the files had, as opposed to stand-ins for absent ones
    written: list[float]  # when each file was written, in epoch seconds
    warnings: list[str]  # the reader's, which have not been given yet

    @property
    def end(self) -> float:
        """The time of the last bar, in epoch seconds."""
        return all_times(self.instruments.values())[-1].timestamp()


def read_download(
    files: list[str], options: ReadOptions, known: Sequence[Format], bar_seconds: float, last: pd.Timestamp | None
) -> Download:
    """Read files in the `known` formats, for a trader with bars of this size. `last` is the time of its last bar."""
    plain = options.model_copy(update={"times_at_end": False})
    series, report = read_series(files, options if options.resample else plain, known, daily=bar_seconds >= DAY)
    offset = offset_to_start(options, bar_seconds)
    shifted = {symbol: bars.set_axis(bars.index - offset) for symbol, bars in series.items()}
    instruments = as_instruments(shifted if options.all_symbols else shifted.popitem()[1])
    if bar_seconds >= DAY:  # stamped as the trader's last bar was, so that none is lost or repeated
        instruments = {symbol: x.set_axis(like_last_day(x.index, last)) for symbol, x in instruments.items()}
    written = [path.stat().st_mtime for path in find_files(files)]
    return Download(instruments, report.formats, report.given, written, list(dict.fromkeys(report.warnings)))


def offset_to_start(options: ReadOptions, bar_seconds: float) -> pd.Timedelta:
    """Return the time from a bar's start to its stamp. One bar cannot show its size, so that of training is used."""
    if options.resample:  # the reader moves the rows, before it merges them
        return pd.Timedelta(0)
    if options.times_at_end and not bar_seconds:
        raise DataError(
            "times_at_end needs the size of the bars, but the agent has met none. Backtest it once on bars of "
            "that size, and save it again."
        )
    return pd.Timedelta(seconds=bar_seconds * options.times_at_end)


def is_up_to_date(saved: SavedState, files: list[str], history: list[str], given: dict, bar_seconds: float) -> bool:
    """Whether the files end on the state's last bar and revise none, and the history has nothing later.

    A trader would then have nothing to do, so the reader's warnings are given here. If in doubt, return False.
    `given` has the reading options.
    """
    header = saved.header
    if not saved.state or header.undelivered:
        return False
    by_symbol = {} if is_lone(header.traded) or given.get("symbol") else {"all_symbols": True}
    options, recent = ReadOptions(**by_symbol | given), RecentBars(saved.recent_bars())
    last = saved.state.live.time.item()
    stamp = pd.Timestamp(last, unit="s", tz="UTC" if header.zoned else None) if last > -math.inf else None

    def is_known(symbol: str, bars: pd.DataFrame) -> bool:
        rows, kept = rows_of(bars), recent.last(symbol)
        same_end = kept is not None and len(rows) > 0 and rows[-1, 0] == kept[0]
        return same_end and (bars.index.tz is not None) == header.zoned and not recent.compare(symbol, rows, COLUMNS)

    try:
        earlier = read_download(history, options, (), bar_seconds, stamp) if history else None
        latest = read_download(files, options, header.formats, bar_seconds, stamp)
    except DataError:
        return False
    if (earlier and earlier.end > last) or latest.end != last:
        return False
    if not all(is_known(symbol, bars) for symbol, bars in latest.instruments.items()):
        return False
    for message in (earlier.warnings if earlier else []) + latest.warnings:
        warn(message)
    return True
