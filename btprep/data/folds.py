"""Walk-forward folds. Each is training bars, then validation bars, a gap and a test period, placed by times alone."""

from itertools import pairwise
from typing import Annotated, Any, NamedTuple, cast

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field

from btprep._docstrings import lists_its_fields
from btprep._runtime.settings import Count, Settings
from btprep.data.instruments import Instruments
from btprep.data.names import PRICES
from btprep.data.splitting import Date, read_duration, read_fraction, split_at
from btprep.errors import ConfigError, DataError

DEFAULT_COUNT, MAX_COUNT = 5, 10_000
MIN_BARS = 2  # a decision, and the bar that it fills on
NEARLY = 0.9  # data that starts on January 2 has a year before the next January
PERIODS = {"years": "Y", "months": "M", "weeks": "W", "days": "D", "hours": "h", "minutes": "min", "seconds": "s"}


def _length(given: Any) -> int | str:
    """Parse a length as a number of bars, or as the text of a duration. A duration of nothing is 0."""
    if isinstance(given, int | np.integer | str) and str(given).isdecimal() and len(str(given)) < 16:
        return int(given)
    if isinstance(given, str) and (duration := read_duration(given.strip())):
        return given.strip() if any(duration.kwds.values()) else 0
    raise ValueError(f'{given!r} is not a length. Give a whole number of bars, or a duration such as "1y", "3M", "5D".')


def _positive_length(given: Any) -> int | str | None:
    if given is not None and not _length(given):
        raise ValueError(f"A fold cannot train or test on {given!r} bars. Give a length above 0, or leave it out.")
    return given and _length(given)


def _length_or_fraction(given: Any) -> int | str | float:
    fraction = read_fraction(given.strip()) if isinstance(given, str) else given
    return fraction if isinstance(fraction, float) and 0 <= fraction < 1 else _length(given)


class Span(NamedTuple):
    """The times of the first and last bar of a period."""

    first: pd.Timestamp
    last: pd.Timestamp

    def cut(self, bars: Instruments) -> Instruments:
        return {symbol: frame.loc[self.first : self.last] for symbol, frame in bars.items()}


class Fold(NamedTuple):
    """The periods of one walk-forward step. There is no validation period if there is only one setting to choose."""

    train: Span
    validation: Span | None
    test: Span

    def history(self, bars: Instruments, traded: Span) -> Instruments:
        """Return the fold's bars before those `traded`, with the gap, to warm up the features."""
        return Span(self.train.first, traded.first - pd.Timedelta(1, traded.first.unit)).cut(bars)

    def describe(self) -> dict[str, list[str] | None]:
        """Return the periods as JSON-ready data. The field names are keys of sweep.json, so they must not change."""
        return {name: span and [time.isoformat() for time in span] for name, span in self._asdict().items()}


@lists_its_fields
class Folds(Settings):
    """Settings of a walk-forward test: how many folds there are, and how long each trains and tests.

    A length is a whole number of bars, or a duration such as "1y", "3M", "5D" or "12h".

    Example:
        bp.Folds(train="1y", test="3M")
    """

    count: Annotated[Count, Field(le=MAX_COUNT)] | None = None
    """The folds, of which the latest are kept. The default is 5, or given `train` and `test`, as many as fit."""
    train: Annotated[int | str | None, BeforeValidator(_positive_length)] = None
    """The length that a fold learns from, with its validation bars."""
    test: Annotated[int | str | None, BeforeValidator(_positive_length)] = None
    """The length of a test period. A duration follows the calendar."""
    start: Any = None
    """The date on which the first test period starts. Every period from then on is a fold."""
    gap: Annotated[int | str, BeforeValidator(_length)] = 0
    """The length before each test period that is neither learnt from nor traded."""
    validation: Annotated[int | str | float, BeforeValidator(_length_or_fraction)] = 0.2
    """The last part of what a fold learns from, kept for choosing among settings: a fraction or a length."""
    expand: bool | None = None
    """Whether every fold learns from the first bar on. The default is to slide if `train` is given."""
    warm_start: bool = False
    """Start each trial from the weights that its seed and settings reached in the fold before."""

    def __init__(self, count: int | None = None, **others: Any) -> None:
        super().__init__(count=count, **others)

    def lay_out(self, times: pd.DatetimeIndex, *, validated: bool) -> list[Fold]:
        """Place the folds on these times. Unless `validated`, the validation bars are trained on too."""
        if validated and not self.validation:
            raise ConfigError("validation is 0, but settings are chosen on validation bars. Give a fraction, as 0.2.")
        if self.start is not None:
            edges = self._edges_from(times, _row_of(times, self.start))
        else:
            edges = self._equal_edges(times) if self.test is None else self._regular_edges(times, self.test)
        expand = self.train is None if self.expand is None else self.expand
        context = self.train or _back(times, edges[0], self.gap)

        def span(start: int, stop: int, use: str) -> Span:
            if stop - start < MIN_BARS:
                raise _too_few(times, f"would leave fold {len(folds)} under {MIN_BARS} bars for {use}")
            return Span(times[start], times[stop - 1])

        folds: list[Fold] = []
        for test, stop in pairwise(edges):
            end = _back(times, test, self.gap)
            start = 0 if expand else _back(times, end, context)
            middle = self._validation_start(times, start, end) if validated else end
            validation = span(middle, end, "validation") if validated else None
            folds.append(Fold(span(start, middle, "training"), validation, span(test, stop, "testing")))
        return folds

    def _edges_from(self, times: pd.DatetimeIndex, first: int) -> list[int]:
        """Return the row at which each test period starts, beginning at the row `first`, and then the end."""
        if not MIN_BARS <= first <= len(times) - MIN_BARS:
            use = "test" if first >= MIN_BARS else "learn from"
            raise _too_few(times, f"leave none to {use} with start={self.start}")
        if self.test is None:
            return _divided(first, len(times), self.count or DEFAULT_COUNT)
        units, size = _in_units(times, self.test)
        starts = first + _changes((units[first:] - units[first]) // size)
        # A lone bar joins the period before it.
        starts = starts[np.r_[True, np.diff(starts, append=len(times))[1:] >= MIN_BARS]]
        starts = starts[np.r_[True, starts[1:] - first >= MIN_BARS]][-(self.count or len(starts)) :]
        if len(starts) > MAX_COUNT:
            raise ConfigError(
                f"A period of {self.test!r} gives {len(starts):,} folds, over {MAX_COUNT:,}. Lengthen it."
            )
        return [*starts.tolist(), len(times)]

    def _equal_edges(self, times: pd.DatetimeIndex) -> list[int]:
        """Divide the bars into equal test periods. Return the row at which each starts, and then the end."""
        count = self.count or DEFAULT_COUNT
        first = self._first_test_row(times, 1) if self.train else len(times) // (count + 1)
        if len(times) - first < count * MIN_BARS:
            raise _too_few(times, f"cannot hold {count} test periods after the first training period")
        return _divided(first, len(times), count)

    def _regular_edges(self, times: pd.DatetimeIndex, test: int | str) -> list[int]:
        """Return the row at which each test period of the length `test` starts, and then the end."""
        units, size = _in_units(times, test)
        if self.train:
            starts = _changes(units)
            starts = starts[starts >= self._first_test_row(times, NEARLY if isinstance(test, str) else 1)]
            starts = starts[_changes((units[starts] - units[starts[:1]]) // size)]
        else:
            starts = _changes((units - units[-1] - 1) // size)[1:]
        starts = starts[np.diff(starts, append=len(times)) >= MIN_BARS]  # a lone bar joins the period before it

        count = self.count or (len(starts) if self.train else DEFAULT_COUNT)
        if not 0 < count <= len(starts):
            raise _too_few(times, f"hold only {len(starts)} test periods of {test!r} after a training period")
        if count > MAX_COUNT:
            raise ConfigError(f"test={test!r} gives {count:,} folds, over the limit of {MAX_COUNT:,}. Lengthen it.")
        return [*starts[-count:].tolist(), len(times)]

    def _first_test_row(self, times: pd.DatetimeIndex, fraction: float) -> int:
        return _forward(times, _forward(times, 0, self.train or 0, fraction), self.gap)

    def _validation_start(self, times: pd.DatetimeIndex, start: int, end: int) -> int:
        length = self.validation
        return _back(times, end, round(length * (end - start)) if isinstance(length, float) else length)


def walking_folds(
    times: pd.DatetimeIndex, start: Date | None, every: int | str, window: int | str | None
) -> list[Fold]:
    """Lay out the folds of `Agent.walk_forward` and `forecast`, from their arguments."""
    for name, length in {"every": every, "window": 1 if window is None else window}.items():
        try:
            _positive_length("" if length is None else length)
        except ValueError as error:
            raise ConfigError(f"{name} is {length!r}. {error}") from None
    if len(times) < 2 * MIN_BARS:
        raise DataError(f"There are only {len(times)} bars, which is too few to walk forward. Supply more.")
    if start is None:
        row = len(times) // 2 if window is None else _forward(times, 0, _length(window))
        start = times[min(row, len(times) - 1)]
    return Folds(start=start, test=every, train=window).lay_out(times, validated=False)


def _in_units(times: pd.DatetimeIndex, length: int | str) -> tuple[np.ndarray, int]:
    """Number the times by their bar, day, month or so, and count how many of those units make the length."""
    if isinstance(length, int):
        return np.arange(len(times)), length
    ((unit, size),) = cast(pd.DateOffset, read_duration(length)).kwds.items()
    return times.tz_localize(None).to_period(PERIODS[unit]).asi8, size


def _row_of(times: pd.DatetimeIndex, date: Date) -> int:
    """Return the first row at or after a date, which is read as `split` reads it."""
    return len(split_at(pd.DataFrame(dict.fromkeys(PRICES, 1.0), times), date)[0])


def _divided(start: int, stop: int, count: int) -> list[int]:
    """Return the edges of `count` equal parts of the rows from `start` to `stop`."""
    return [start + (stop - start) * number // count for number in range(count + 1)]


def _changes(numbers: np.ndarray) -> np.ndarray:
    """Return where each run of equal numbers starts."""
    return np.unique(numbers, return_index=True)[1]


def _back(times: pd.DatetimeIndex, row: int, length: int | str) -> int:
    """Return the row that is `length` before `row`, or else the first."""
    if isinstance(length, int):
        return max(row - length, 0)
    try:
        return int(times.searchsorted(times[row] - read_duration(length)))
    except (OverflowError, ValueError):  # longer than the calendar
        return 0


def _forward(times: pd.DatetimeIndex, row: int, length: int | str, fraction: float = 1) -> int:
    """Return the row that is `length` after `row`, or else the end. A duration is first multiplied by `fraction`."""
    if isinstance(length, int):
        return min(row + length, len(times))
    try:
        span = times[row] + read_duration(length) - times[row]
        return int(times.searchsorted(times[row] + span * fraction))
    except (IndexError, OverflowError, ValueError):  # past the bars, or the calendar
        return len(times)


def _too_few(times: pd.DatetimeIndex, problem: str) -> DataError:
    return DataError(
        f"There are too few bars for these folds: the {len(times):,} from {times[0].isoformat()} to "
        f"{times[-1].isoformat()} {problem}. Ask for fewer folds or other lengths, or supply more bars."
    )
