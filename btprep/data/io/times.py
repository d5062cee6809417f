"""Parses dates, times of day and zones as files write them, singly or by the column.

Years of bars have few distinct dates and times of day, so each spelling is read only once.
"""

import contextlib
import datetime as dt
import functools
import re
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from btprep.data.io.format import Columns
from btprep.data.io.options import COUNTED_TIMES, find_zone, option
from btprep.data.io.table import Table, to_numbers
from btprep.data.names import folded
from btprep.errors import DataError, quoted

ORDERS = {"dmy": "day-first", "mdy": "month-first", "ymd": "year-first"}
STAMP = r"^(?P<day>\d{8}|\d+[-/.]\d+[-/.]\d+\.?|[^:]*[^:\s,])(?:[TD\s_,-]+(?P<clock>.*))?$"
SERIAL_DAYS = (10_000, 50_000)  # as spreadsheets count them: 1927 to 2036

_MONTHS = (
    "jan january januar janv janvier ene enero gen gennaio janeiro januari oca ocak янв января",
    "feb february februar févr février febrero fev febbraio fevereiro februari şub şubat фев февр февраля",
    "mar march mär märz mrz mars marzo março mrt maart maret mart мар марта",
    "apr april avr avril abr abril aprile nis nisan апр апреля",
    "may mai mayo mag maggio maio mei maj may\u0131s мая май",
    "jun june juni juin junio giu giugno junho haz haziran июн июня",
    "jul july juli juil juillet julio lug luglio julho tem temmuz июл июля",
    "aug august août ago agosto augustus agustus agu ağu ağustos авг августа",
    "sep sept september septembre septiembre set settembre setembro eyl eylül сен сент сентября",
    "oct october okt oktober octobre octubre out ott ottobre outubro eki ekim окт октября",
    "nov november novembre noviembre novembro kas kas\u0131m ноя нояб ноября",
    "dec december dez dezember déc décembre dic diciembre dicembre dezembro des desember ara aral\u0131k дек декабря",
)
MONTH_NUMBERS = {name: number for number, names in enumerate(_MONTHS, 1) for name in names.split()}
_WEEKDAY_OR_SUFFIX = re.compile(
    r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +|(?<=\d)(?:st|nd|rd|th)\b| de\b|(?:[日일]| ?\u0433\.)?(?: ?\(\w\))?$"
)
_Y, _M, _D, _NAME, _GAP = r"(?P<y>\d{4})", r"(?P<m>\d\d?)", r"(?P<d>\d\d?)", r"(?P<m>[^\W\d]+)", "[ ,./'-]"
_DATES = (  # the spellings that show the order of their parts. Those with no day are the first of the month.
    rf"{_Y}(?P<m>\d\d)(?P<d>\d\d)",
    rf"{_Y}[-/.年년] ?{_M}[-/.月월] ?{_D}\.?",
    rf"{_Y}(?:[-/](?=\d\d)|[年년] ?){_M}[月월]?",
    rf"(?P<y>1[0-4]\d)[/年]{_M}[/月]{_D}",  # Taiwan's
    rf"{_Y}{_GAP}*{_NAME}{_GAP}*{_D}?",
    rf"{_D}?{_GAP}*{_NAME}{_GAP}*{_Y}",
    rf"{_D}{_GAP}*{_NAME}{_GAP}*(?P<y>\d\d)",
    rf"{_NAME}{_GAP}*{_D}{_GAP}+(?P<y>\d\d|\d{{4}})",
)
_OPEN_ORDER = re.compile(r"(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d\d|\d{4})\.?")
_PLAIN_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?(?:[eE]\+?\d+)?")
_CLOCK = re.compile(
    r"(?:(\d\d?)(?:[:.h](\d\d)(?:[:.](\d\d))?|(?<=\d\d)(\d\d)(\d\d)?)?(?:(?:[.,]|(?<=^\d{6})(?=\d{3}$))(\d+))?)?"
    r"(?:[- ]?([ap])\.?m\.?)? *(Z|[-+][\d:]+|[a-z]{2}[\w/+:-]*)?(?: \(.*\)|[一二三四五六日])?",  # or a weekday
    re.IGNORECASE,
)
# Only abbreviations with one meaning: CST, IST and BST each have several.
_ZONE_HOURS = {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "CEST": 2, "EEST": 3}
_ZONE_HOURS |= {"MSK": 3, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11}

LAST_SHORT_YEAR = 2049  # 49 is 2049, and 50 is 1950
_AT_ONCE = 2**18
_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
_SECONDS_1980, _SECONDS_2100 = 315_532_800, 4_102_444_800

Times = tuple[np.ndarray, pd.Categorical]  # each row's time as its own clock showed it, or NaT, and its zone's name


class AmbiguousDateOrder(DataError):
    """Raised when more than one order of day, month and year fits. Another file of the series may settle it."""


def read_times(cells: pd.DataFrame, columns: Columns, decimal: str, order: str, date_format: str) -> Times:
    """Parse a table's times. With no `order`, a date that needs one is NaT."""
    dates, clocks = cells[columns.date[0]], cells.get(columns.clock)
    if dates.dtype.kind == "M":
        times, zones = _from_datetimes(pd.DatetimeIndex(dates))
    elif "%" in date_format:
        return _from_datetimes(_by_format(dates, clocks, date_format))
    elif columns.counted:
        values = to_numbers(dates, decimal)
        for at in columns.date[1:]:  # into digits such as 20240311
            part = to_numbers(cells[at], decimal)
            values = values * 100 + np.where(np.isin(part, range(100)), part, np.nan)
        times, zone = _from_numbers(values * 100 if len(columns.date) == 4 else values, date_format)
        zones = pd.Categorical.from_codes(np.zeros(len(times), np.int8), [zone])
    else:
        days, stamped = _split_stamps(dates)
        times, zones = _at_clocks(_read_days(days.categories, order)[days.codes], stamped)
    if clocks is None:
        return times, zones
    times, own = _at_clocks(times.astype("datetime64[D]").astype(times.dtype), as_labels(clocks), apart=True)
    return times, own if any(own.categories) else zones


def to_utc(wall: np.ndarray, zone: dt.tzinfo, name: str, early: bool) -> np.ndarray:
    """Convert local times to UTC. Those that a change of the clocks skips are NaT.

    So are those that it repeats, unless their zone's `name`, their order or `early` shows which of the two is meant.
    """
    step = -1 if wall[0] > wall[-1] else 1
    index = pd.DatetimeIndex(wall[::step])
    ambiguous = name == _zone_names(zone)[1] if name in _zone_names(zone) else early or "infer"
    try:
        local = index.tz_localize(zone, ambiguous=ambiguous, nonexistent="NaT")
    except ValueError:
        local = index.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    return local.tz_convert(None).to_numpy()[::step]


def as_labels(column: pd.Series) -> pd.Categorical:
    """Return cells that take few values, such as symbols, as categories of text."""
    if column.dtype == "category":
        return as_labels(column.cat.categories.to_series())[column.array.codes]
    if column.dtype.kind == "f" and (column.dropna() % 1 == 0).all():
        column = column.map("{:.0f}".format, na_action="ignore")
    return _coded(_tidy(_as_text(column))).to_pandas().array


def read_day(text: str, order: str, latest: int = LAST_SHORT_YEAR) -> dt.date | None:
    """Return the date, if the text is one. `order` matters only where the spelling leaves it open.

    With no order, such a date must have just one reading. A year of two digits is the last such up to `latest`.
    """
    text = _WEEKDAY_OR_SUFFIX.sub("", folded(text).strip())
    if (match := _OPEN_ORDER.fullmatch(text)) and not order:
        readings = {read_day(text, each, latest) for each in ORDERS} - {None}
        return readings.pop() if len(readings) == 1 else None
    if match:
        parts = dict(zip(order, match.groups(), strict=True))
    elif match := next(filter(None, (re.fullmatch(pattern, text) for pattern in _DATES)), None):
        parts = match.groupdict()
    else:
        return None
    year = int(parts["y"])
    year = {2: latest - (latest - year) % 100, 3: 1911 + year}.get(len(parts["y"]), year)
    try:
        date = dt.date(year, MONTH_NUMBERS.get(parts["m"]) or int(parts["m"]), int(parts.get("d") or 1))
    except ValueError:
        return None
    return date if 1700 <= year <= 2200 else None


def read_clock(text: str) -> tuple[int, str] | None:
    """Return the microseconds since midnight and the zone's name, if the text is a time of day. "" is midnight."""
    match = _CLOCK.fullmatch(text.strip())
    if not match:
        return None
    hour, minute, second = int(match[1] or 0), int(match[2] or match[4] or 0), int(match[3] or match[5] or 0)
    fraction, half, zone = match[6] or "", match[7], match[8] or ""
    if minute > 59 or second > 59 or (hour, minute, second) > (24, 0, 0) or (fraction and not (match[3] or match[5])):
        return None
    if (half and not 1 <= hour <= 12) or (not match[1] and zone and read_zone(zone) is None):
        return None
    if half:
        hour = hour % 12 + 12 * (half.lower() == "p")
    return ((hour * 60 + minute) * 60 + second) * 10**6 + int(fraction[:6].ljust(6, "0")), zone


def read_zone(name: str, given: dt.tzinfo | None = None) -> dt.tzinfo | None:
    """Return the zone with this name. One of the `given` zone's own names stands for it all year, as EST often does."""
    if given and name.isalpha() and name.upper() in {*_zone_names(given)} - {"UTC", "GMT"}:
        return given
    if name.upper() in _ZONE_HOURS:
        return dt.timezone(dt.timedelta(hours=_ZONE_HOURS[name.upper()]))
    return find_zone("America/New_York" if name == "ET" else name)


def _zone_names(zone: dt.tzinfo) -> list[str | None]:
    """Return a zone's short names in winter and in summer."""
    moments = [dt.datetime(2020, month, 1, tzinfo=zone) for month in (1, 7)]
    return [moment.tzname() for moment in sorted(moments, key=lambda x: x.utcoffset() or dt.timedelta())]


def zone_in_name(name: str) -> str:
    """Return the zone that a column's name gives, as in "Gmt time" or "Time (Europe/Athens)"."""
    words = re.findall(r"(?i:utc|gmt)(?:[-+][\d:]+)?|[A-Z][a-z]+/\w+|\b[A-Z]{1,3}T\b|(?<=\()[a-z]{1,3}t\b", name)
    words = [word if "/" in word else word.upper() for word in words]
    return next(filter(read_zone, words), "")


def is_stamp(cell: str, date_format: str = "auto") -> bool:
    """Return whether the cell could be a date, with or without a time of day."""
    if len(cell) > 80:
        return False
    if "%" in date_format and _fits(cell, date_format):
        return True
    if _PLAIN_NUMBER.fullmatch(cell):
        size = abs(float(cell.replace(",", ".")))
        serial = SERIAL_DAYS[0] <= size <= SERIAL_DAYS[1] and cell[0] not in "-0"
        return date_format in COUNTED_TIMES or size >= 10**7 or serial
    # A spreadsheet may give an epoch thousands marks.
    return is_written_date(cell) or bool(re.fullmatch(r"\d{1,3}(?:[,.\s]\d{3}){3,}", cell))


@functools.lru_cache(maxsize=4096)
def is_written_date(cell: str) -> bool:
    match = re.match(STAMP, unicodedata.normalize("NFKC", cell[:80]))
    return bool(match and any(read_day(match["day"], order) for order in ORDERS) and read_clock(match["clock"] or ""))


def is_date_apart(cells: list[str]) -> bool:
    """Return whether three cells could be a year, a month and a day, with the year first or last."""
    text = "/".join(cell.removesuffix(".0") for cell in cells)
    return bool(re.fullmatch(r"(?:19|20)\d\d/\d\d?/\d\d?|\d\d?/\d\d?/(?:19|20)\d\d", text)) and is_written_date(text)


def is_clock(cell: str) -> bool:
    """Return whether the cell can only be a time of day, and not a number."""
    return bool(re.match(r"\d\d?(?::\d\d|\.\d\d\.\d\d$|[- ]?[AaPp][Mm])", cell) and read_clock(cell))


def _fits(cell: str, date_format: str) -> bool:
    """Return whether the cell fits the format, which may go on to a time of day that is in another column."""
    for attempt in (date_format, re.split(r"\s+(?=%[HI])", date_format)[0]):
        with contextlib.suppress(ValueError, re.error):
            return bool(dt.datetime.strptime(cell, attempt))
    return False


def _split_stamps(stamps: pd.Series) -> list[pd.Categorical]:
    """Split text into dates and times of day, each as categories in the order of their first rows."""
    if stamps.dtype == "category":
        return [part[stamps.array.codes] for part in _split_stamps(stamps.cat.categories.to_series())]
    text = _as_text(stamps)
    pieces = (text[start : start + _AT_ONCE] for start in range(0, len(text), _AT_ONCE))
    coded = [list(map(_coded, _split_by_place(piece) or _split_by_pattern(piece))) for piece in pieces]
    return [pa.chunked_array(parts).to_pandas().array for parts in zip(*coded, strict=True)]


def _split_by_place(text: pa.ChunkedArray) -> list[pa.ChunkedArray] | None:
    """Split all the stamps at one position, if they have the length of the first and its separator in that place."""
    model = re.match(STAMP, first := text[0].as_py())
    if not model or first != first.strip() or not pc.all(pc.string_is_ascii(text)).as_py():
        return None
    try:
        fixed = text.cast(pa.binary(len(first)))
    except pa.ArrowInvalid:
        return None
    end, start = model.end("day"), model.start("clock") if model["clock"] else len(first)
    if start > end and len(pc.binary_slice(fixed, end, start).unique()) > 1:
        return None
    return [pc.binary_slice(fixed, *ends) for ends in ((0, end), (start, len(first)))]


def _split_by_pattern(text: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    parts = pc.extract_regex(_tidy(text), STAMP)
    return [pc.struct_field(parts, name).fill_null("") for name in ("day", "clock")]


def _as_text(column: pd.Series) -> pa.ChunkedArray:
    return pa.table([column.astype("str").fillna("")], ["text"])["text"]


def _tidy(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Trim spaces from the ends, and turn no-break spaces into plain ones."""
    plain = pc.all(pc.string_is_ascii(text)).as_py()
    return pc.utf8_trim_whitespace(text if plain else pc.utf8_normalize(text, "NFKC"))


def _coded(text: pa.ChunkedArray) -> pa.DictionaryArray:
    return text.dictionary_encode().combine_chunks().cast(pa.dictionary(pa.int32(), pa.string()))


def _from_datetimes(index: pd.DatetimeIndex) -> Times:
    """Return a DataFrame's times as a file would have them, with each one's offset from UTC for its zone."""
    wall = index.as_unit("us").tz_localize(None)
    if index.tz is None:
        return wall.to_numpy(), pd.Categorical([""]).repeat(len(index))
    codes, offsets = pd.factorize((wall - index.tz_convert(None)).fillna(dt.timedelta()))
    return wall.to_numpy(), pd.Categorical.from_codes(codes, [str(dt.timezone(offset)) for offset in offsets])


def _by_format(dates: pd.Series, clocks: pd.Series | None, date_format: str) -> pd.DatetimeIndex:
    text = pd.Index(as_labels(dates), dtype="str")
    if clocks is not None:
        text += " " + pd.Index(as_labels(clocks), dtype="str")
    try:
        return pd.to_datetime(text, format=date_format, errors="coerce", utc="%z" in date_format.lower())
    except (ValueError, re.error) as error:
        raise DataError(f"date_format {date_format!r} cannot be used: {error}") from None


def _from_numbers(values: np.ndarray, unit: str) -> tuple[np.ndarray, str]:
    """Parse spreadsheet days, epochs or digits such as 20240304, by `unit` or else by their size. Name their zone."""
    known = values
    if not (finite := np.isfinite(values)).all():
        values, known = np.where(finite, values, np.nan), values[finite]
    typical = np.quantile(np.abs(known[:: len(known) // 1000 + 1]), 0.75, method="nearest") if len(known) else 0
    if unit == "excel" or (unit not in COUNTED_TIMES and SERIAL_DAYS[0] <= typical <= SERIAL_DAYS[1]):
        seconds = np.round((values - 25_569) * 86_400)  # a spreadsheet's day 25,569 is 1970-01-01
        return _from_microseconds(seconds * 1e6), ""
    if unit in _MICROSECONDS:
        return _from_microseconds(values * _MICROSECONDS[unit]), "UTC"
    digits = len(spelled := f"{typical:.0f}")
    if digits <= 8:  # a date, or else more likely a row count than a time before 1973
        return _from_digits(values * 10**6), ""
    if digits in (12, 14) and read_day(spelled[:8], "") and read_clock(spelled[8:]):
        return _from_digits(values * 10 ** (14 - digits)), ""
    return _from_microseconds(values * _epoch_scales(values, known, typical)), "UTC"


def _epoch_scales(values: np.ndarray, known: np.ndarray, typical: float) -> np.ndarray:
    """Return the microseconds in each epoch's unit, by its size, as vendors change unit within a file.

    Near 1970 that fails, so one unit serves for all.
    """
    bounds, scales = [1e11, 1e14, 1e17], np.array(list(_MICROSECONDS.values()))
    smallest, largest = np.searchsorted(bounds, [known.min(), known.max()])
    if smallest != largest:
        each = scales[np.searchsorted(bounds, values)]
        modern = (values * each >= _SECONDS_1980 * 1e6) & (values * each <= _SECONDS_2100 * 1e6)
        if modern.sum() > 0.9 * len(known) and known.min() >= 0:
            return np.where(modern, each, np.nan)
    return scales[np.searchsorted(bounds, typical)]


def _from_microseconds(counts: np.ndarray) -> np.ndarray:
    """Turn counts since 1970 into times, in place, as new memory is what costs most here."""
    counts[(counts < -8e15) | (counts > 8e15)] = np.nan  # over 250 years from 1970
    times = counts.view("datetime64[us]")
    np.copyto(times, np.rint(counts, out=counts), casting="unsafe")
    return times


def _from_digits(values: np.ndarray) -> np.ndarray:
    """Parse numbers that spell YYYYMMDDhhmmss."""
    day_codes, days = pd.factorize(values // 10**6, use_na_sentinel=False)
    clock_codes, clocks = pd.factorize(values % 10**6, use_na_sentinel=False)
    midnight = np.array([read_day(f"{day:.0f}", "ymd") for day in days], "datetime64[us]")
    return _at_clocks(midnight[day_codes], pd.Categorical([f"{clock:06.0f}" for clock in clocks])[clock_codes])[0]


def _read_days(spellings: pd.Index | pd.Series, order: str, latest: int = LAST_SHORT_YEAR) -> np.ndarray:
    """Parse dates. Years of two digits that run on from 49 to 50 are all of one century, as 1928 to 1950 are."""
    days = [read_day(day, order, latest) for day in spellings.tolist()]
    years = {day.year for day in days if day}
    if latest == LAST_SHORT_YEAR and {latest, latest - 99} <= years:
        return _read_days(spellings, order, max(set(range(latest - 100, latest)) - years))
    return np.array(days, "datetime64[us]")


def has_open_order(cell: str) -> bool:
    """Return whether the cell holds a date such as 04/03/24, whose spelling does not give the order of its parts."""
    return bool(re.search(r"(?<![\d:./-])\d\d?[-/.] ?\d\d?[-/.] ?\d\d", cell[:20]))


def find_date_order(stamps: pd.Series, table: Table) -> str:
    """Return the one order in which all the dates exist and, failing that, run one way, or "" if none is needed."""
    days = pd.Series(_split_stamps(stamps)[0], stamps.index).drop_duplicates()
    readings = pd.DataFrame({order: _read_days(days, order) for order in ORDERS}, days.index).dropna(how="all")
    if not (fits := list(readings.dropna(axis=1))):
        this, that = (readings[order].isna().idxmax() for order in ("mdy", "dmy"))
        raise DataError(
            f"{table.at(this)}: {quoted(days[this])} cannot be month-first, but {quoted(days[that])} at "
            f"{table.at(that)} cannot be day-first. "
            f"Write all the dates one way, or set {option('date_order', 'dmy')} or 'mdy' to find the odd ones."
        )
    likely = [order for order in fits if _runs_one_way(readings[order].to_numpy())] or fits
    differs = readings.ne(readings[likely[0]], axis=0)
    if (doubtful := differs[likely].any(axis=1)).any():
        raise AmbiguousDateOrder(
            f"{table.at(line := doubtful.idxmax())}: {' and '.join(ORDERS[order] for order in likely)} "
            f"{'both' if len(likely) == 2 else 'all'} fit {quoted(days[line])} "
            f"and every other date. Set {' or '.join(option('date_order', order) for order in likely)}."
        )
    return likely[0] if len(fits) == 1 or differs[fits].any(axis=None) else ""


def _runs_one_way(dates: np.ndarray) -> bool:
    """Return whether the dates rise or fall. One month's days, read as years, do not count.

    Real yearly bars leave out no years, as weekends would, and lie at the turn of a month.
    """
    steps = np.diff(dates) / np.timedelta64(365, "D")
    if len(steps) > 1 and abs(steps).min() >= 1:
        left_out, day = abs(steps).max() >= 2 > abs(steps).min(), pd.DatetimeIndex(dates).day
        if left_out or (day.nunique() == 1 and 3 < day[0] < 28):
            return False
    return bool((steps >= 0).all() or (steps <= 0).all())


def _at_clocks(days: np.ndarray, text: pd.Categorical, apart: bool = False) -> Times:
    """Add times of day to the `days`, in place. In a column apart, a blank is not midnight unless all are blank."""
    codes, spellings = text.codes, text.categories.tolist()
    if apart:  # spreadsheets turn 000500 into 500
        longest = max((len(clock) for clock in spellings if clock.isdigit()), default=0)
        spellings = [clock.zfill(longest + longest % 2) if clock.isdigit() else clock for clock in spellings]
    clocks = [read_clock(clock) if clock or not apart or len(spellings) == 1 else None for clock in spellings]
    if clocks != [(0, "")]:
        days += np.array([clock and clock[0] for clock in clocks], "timedelta64[us]")[codes]
    return days, pd.Categorical([clock[1] if clock else "" for clock in clocks])[codes]
