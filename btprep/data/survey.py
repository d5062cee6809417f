"""What `btprep inspect` shows, as plain values."""

from typing import Any

import pandas as pd

from btprep.data.jumps import find_jumps
from btprep.data.options import ReadOptions
from btprep.data.reader import read_series
from btprep.data.spacing import bar_size, find_gaps, in_words

_SHOWN = 5


def survey(paths: list[str], options: ReadOptions) -> dict[str, Any]:
    series, report = read_series(paths, options)
    return {
        "bars": sum(map(len, series.values())),
        "files": report.files,
        "series": [_summary(symbol, bars) for symbol, bars in series.items()],
        "dropped": report.dropped,
        "warnings": report.warnings,
    }


def _summary(symbol: str, bars: pd.DataFrame) -> dict[str, Any]:
    size = bar_size(bars) if len(bars) > 1 else None
    gaps = find_gaps(bars) if size else pd.Series()
    jumps = find_jumps(bars)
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
    }
