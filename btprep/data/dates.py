"""The spellings of one date, one time of day and one zone."""

import datetime as dt
import re
import unicodedata

from btprep.data.options import COUNTED_TIMES, find_zone

ORDERS = {"dmy": "day-first", "mdy": "month-first", "ymd": "year-first"}
STAMP = r"^(?P<day>\d{8}|\d+[-/.]\d+[-/.]\d+\.?|[^:]*[^:\s,])(?:[T\s_,-]+(?P<clock>.*))?$"
SERIAL_DAYS = (10_000, 50_000)  # as spreadsheets count them: 1927 to 2036

_MONTHS = (
    "jan january januar janv janvier ene enero gen",
    "feb february februar févr février febrero fev",
    "mar march mär märz mrz mars marzo",
    "apr april avr avril abr abril",
    "may mai mayo mag",
    "jun june juni juin junio giu",
    "jul july juli juil juillet julio lug",
    "aug august août ago agosto",
    "sep sept september septembre septiembre set",
    "oct october okt oktober octobre octubre out ott",
    "nov november novembre noviembre",
    "dec december dez dezember déc décembre dic diciembre",
)
MONTH_NUMBERS = {name: number for number, names in enumerate(_MONTHS, 1) for name in names.split()}
_ORNAMENTS = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +|(?<=\d)(?:st|nd|rd|th)\b|日$")
_YEAR_FIRST = re.compile(r"(\d{4})(?:(\d\d)(\d\d)|[-/.年] ?(\d\d?)[-/.月] ?(\d\d?)\.?|[-/](\d\d))")
_YEAR_UNSURE = re.compile(r"(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d\d|\d{4})\.?")
_CLOCK = re.compile(
    r"(?:(\d\d?)(?:[:.h](\d\d)(?:[:.](\d\d))?|(?<=\d\d)(\d\d)(\d\d)?)?(?:[.,](\d+))?)?"
    r"(?:[- ]?([ap])\.?m\.?)? *(Z|[-+][\d:]+|[a-z]{2}[\w/+:-]*)?(?: \(.*\))?",
    re.IGNORECASE,
)
# Only abbreviations with one meaning: CST, IST and BST each have several.
_ZONE_HOURS = {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "CEST": 2, "EEST": 3}
_ZONE_HOURS |= {"MSK": 3, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11}


def read_day(text: str, order: str) -> dt.date | None:
    """The date, if the text is one. `order` matters only where the spelling leaves it open."""
    text = _ORNAMENTS.sub("", text.strip().lower())
    if match := _YEAR_FIRST.fullmatch(text):
        year, month, day = [*filter(None, match.groups()), "1"][:3]
    elif match := _YEAR_UNSURE.fullmatch(text):
        year, month, day = (match[order.index(part) + 1] for part in "ymd")
    elif parts := _with_month_name(text):
        year, month, day = parts
    else:
        return None
    try:
        date = dt.date(_full_year(year), int(month), int(day))
    except ValueError:
        return None
    return date if 1700 <= date.year <= 2200 else None


def read_clock(text: str) -> tuple[int, str] | None:
    """Microseconds since midnight and the name of the zone, if the text is a time of day. Empty text is midnight."""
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


def read_zone(name: str) -> dt.tzinfo | None:
    if name.upper() in _ZONE_HOURS:
        return dt.timezone(dt.timedelta(hours=_ZONE_HOURS[name.upper()]))
    return find_zone("America/New_York" if name == "ET" else name)


def zone_in_name(name: str) -> str:
    """The zone that a column's name gives, as in "Gmt time" or "Time (Europe/Athens)"."""
    words = re.findall(r"(?i:utc|gmt)(?:[-+][\d:]+)?|[A-Z][a-z]+/\w+|\b[A-Z]{1,3}T\b|(?<=\()[a-z]{1,3}t\b", name)
    words = [word if "/" in word else word.upper() for word in words]
    return next(filter(read_zone, words), "")


def is_stamp(cell: str, date_format: str = "auto") -> bool:
    """Whether the cell could be a date, with or without a time of day."""
    if len(cell) > 80 or not re.search(r"\d", cell):
        return False
    if re.fullmatch(r"\d{1,3}(?:[,.\s]\d{3}){3,}", cell):  # an epoch that a spreadsheet gave thousands marks
        return True
    if re.fullmatch(r"-?\d+(?:[.,]\d+)?(?:[eE]\+?\d+)?", cell):
        size = abs(float(cell.replace(",", ".")))
        serial = SERIAL_DAYS[0] <= size <= SERIAL_DAYS[1] and cell[0] not in "-0"
        counted = date_format in COUNTED_TIMES or size >= 10**7 or serial
        return counted or ("%" in date_format and _fits(cell, date_format))
    return is_written_date(cell) or ("%" in date_format and _fits(cell, date_format))


def is_written_date(cell: str) -> bool:
    match = re.match(STAMP, unicodedata.normalize("NFKC", cell[:80]))
    return bool(match and any(read_day(match["day"], order) for order in ORDERS) and read_clock(match["clock"] or ""))


def is_clock(cell: str) -> bool:
    """Whether the cell can only be a time of day, and not a number."""
    return bool(re.match(r"\d\d?(?::\d\d|\.\d\d\.\d\d$|[- ]?[AaPp][Mm])", cell) and read_clock(cell))


def _with_month_name(text: str) -> tuple[str, str, str] | None:
    words, numbers = re.findall(r"[^\W\d]+", text), re.findall(r"\d+", text)
    if len(words) != 1 or words[0] not in MONTH_NUMBERS or not re.fullmatch(r"[\w ,./'-]+\w", text):
        return None
    month = str(MONTH_NUMBERS[words[0]])
    if len(numbers) == 2:
        day, year = reversed(numbers) if len(numbers[0]) == 4 else numbers
        return (year, month, day) if len(year) in (2, 4) and len(day) <= 2 else None
    return (numbers[0], month, "1") if len(numbers) == 1 and len(numbers[0]) == 4 else None


def _full_year(text: str) -> int:
    """A year of two digits is the latest such year that is not after the next."""
    if len(text) == 2:
        latest = dt.date.today().year + 1
        return latest - (latest - int(text)) % 100
    return int(text) if len(text) == 4 else 0


def _fits(cell: str, date_format: str) -> bool:
    """The format may go on to a time of day that is in another column."""
    for attempt in (date_format, re.split(r"\s+(?=%[HI])", date_format)[0]):
        try:
            return bool(dt.datetime.strptime(cell, attempt))
        except (ValueError, re.error):
            continue
    return False
