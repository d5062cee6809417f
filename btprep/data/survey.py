"""Describes, for `btprep inspect`, how files were read, and the gaps, jumps and other oddities of their bars."""

from typing import Any

import numpy as np
import pandas as pd

from btprep.data.adjusting import usual_move
from btprep.data.calendar import bar_size, find_gaps, in_words
from btprep.data.io.format import Format
from btprep.data.io.options import ReadOptions
from btprep.data.io.reader import read_series
from btprep.data.io.times import ORDERS

_SHOWN = 5


def survey(paths: list[str], options: ReadOptions) -> dict[str, Any]:
    """Read the files, and describe them and their bars as JSON-ready data for `btprep inspect`."""
    series, report = read_series(paths, options)
    return {
        "bars": sum(map(len, series.values())),
        "files": [_describe(origin, each) for origin, each in report.files.items()],
        "series": [_summary(symbol, bars) for symbol, bars in series.items()],
        "dropped": report.dropped,
        "warnings": report.warnings,
    }


def _describe(origin: str, found: Format) -> dict[str, Any]:
    """Describe a file's format by the names of its columns. For a file of several symbols' columns, the first's."""
    labels = [name or f"column {at + 1}" for at, name in enumerate(found.names)]
    columns = next(iter(found.groups.values()))
    used = {"date": columns.date, "time": columns.times[len(columns.date) :], "symbol": columns.key}
    used |= {name: (at,) for name, at in columns.numbers.items()}
    taken = {at for each in found.groups.values() for at in (*each.times, *each.key, *each.numbers.values())}
    layout = found.model_dump(include={"encoding", "separator", "header_line", "first_line"})
    return {
        "file": origin,
        **(layout if found.separator else {}),
        "decimal": found.decimal or ".",
        "times": ORDERS.get(found.date_order, "numbers" if columns.counted else "dates"),
        "columns": {role: " + ".join(labels[at] for at in where) for role, where in used.items() if where},
        "unused_columns": [name for at, name in enumerate(found.names) if name and at not in taken],
        "format": found.model_dump(mode="json"),
    }


def _summary(symbol: str, bars: pd.DataFrame) -> dict[str, Any]:
    size = bar_size(bars) if len(bars) > 1 else None
    gaps = find_gaps(bars) if size else pd.Series()
    jumps, padded = _jumps(bars), _padded_runs(bars)
    return {
        "symbol": symbol,
        "bars": len(bars),
        "start": bars.index[0].isoformat(),
        "end": bars.index[-1].isoformat(),
        "timezone": bars.index.tz and "UTC",
        "columns": list(bars.columns),
        "bar_size": size and in_words(size),
        "bar_seconds": size and size.total_seconds(),
        "lowest_close": float(bars["close"].min()),
        "highest_close": float(bars["close"].max()),
        "gaps": len(gaps),
        "longest_gaps": [
            {"after": time.isoformat(), "length": in_words(gap), "seconds": gap.total_seconds()}
            for time, gap in gaps.head(_SHOWN).items()
        ],
        "jumps": len(jumps),
        "largest_jumps": [{"time": time.isoformat(), "change": change} for time, change in jumps.head(_SHOWN).items()],
        "padded_runs": len(padded),
        "longest_padded_runs": [{"start": time.isoformat(), "bars": n} for time, n in padded.head(_SHOWN).items()],
        "volume_change": _volume_change(bars["volume"]),
    }


def _jumps(bars: pd.DataFrame) -> pd.Series:
    """Return the changes from close to close of more than 2% and 20 usual moves, largest first."""
    close = bars["close"].to_numpy()
    moves = pd.Series(np.log(close[1:] / close[:-1]), bars.index[1:])
    jumps = moves[moves.abs() > min(max(0.02, 20 * usual_move(close)), np.log(1.9))]
    return np.expm1(jumps.sort_values(key=abs, ascending=False))


def _padded_runs(bars: pd.DataFrame) -> pd.Series:
    """Return the lengths of the runs of three or more bars at one price with no volume, by start, longest first."""
    idle = ((bars["high"] == bars["low"]) & (bars["volume"] == 0)).to_numpy()
    continues = idle[1:] & idle[:-1] & (np.diff(bars["close"]) == 0)
    starts = np.flatnonzero(np.r_[True, ~continues])
    lengths = pd.Series(np.diff(starts, append=len(bars)), bars.index[starts])
    return lengths[lengths >= 3].sort_values(ascending=False, kind="stable")


def _volume_change(volume: pd.Series) -> dict[str, Any] | None:
    """Find where the volume's level changes most, if that is at least eightfold and the two levels hardly overlap."""
    logs = np.log(volume[volume > 0])
    span = max(5, len(logs) // 20)
    means = logs.rolling(span).mean()
    shifts = (means.shift(-span) - means).abs().dropna()
    if shifts.empty:
        return None
    at = span + int(shifts.argmax())
    before, after = logs.iloc[at - span : at], logs.iloc[at : at + span]
    apart = before.quantile(0.8) < after.quantile(0.2) or after.quantile(0.8) < before.quantile(0.2)
    factor = float(np.exp(after.median() - before.median()))
    return {"time": logs.index[at].isoformat(), "factor": factor} if apart and not 1 / 8 < factor < 8 else None
