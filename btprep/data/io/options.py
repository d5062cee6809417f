"""The options of `read_bars`, which are also the config's `[data]` table and flags, and the report of a reading."""

import datetime as dt
import re
import zoneinfo
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pydantic

from btprep._runtime.settings import Settings
from btprep.data.io.format import Format
from btprep.data.names import BOOKKEEPING, PRICES
from btprep.errors import counted, suggest, warn

NUMBER_ROLES = (*PRICES, "volume", *BOOKKEEPING, "funding")
ROLES = ("date", "time", "symbol", *NUMBER_ROLES)
COUNTED_TIMES = ("s", "ms", "us", "ns", "excel")

_OFFSET = re.compile(r"(?:UTC|GMT)? ?([-+])([01]?\d):?([0-5]\d)?", re.IGNORECASE)
_UNITS = {
    "milliseconds": "ms",
    "seconds": "s|sec",
    "minutes": "m|min",
    "hours": "[hH]",
    "days": "[dD]",
    "weeks": "[wW]",
}


def find_zone(name: str) -> dt.tzinfo | None:
    """Return the zone with this name or this offset from UTC."""
    if name.upper() in ("Z", "UTC", "GMT"):
        return dt.UTC
    if offset := _OFFSET.fullmatch(name):
        sign, hours, minutes = offset.groups("0")
        return dt.timezone(dt.timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        return None


def find_length(text: str) -> dt.timedelta | None:
    """Parse a length of time such as "5min" or "2 hours"."""
    for unit, short in _UNITS.items():
        if match := re.fullmatch(rf"([1-9]\d{{0,3}})? ?(?:{short}|{unit}?)", text):
            return dt.timedelta(**{unit: int(match[1] or 1)})
    return None


def _is_encoding(name: str) -> bool:
    try:
        return bool("a".encode(name))
    except (LookupError, ValueError):
        return False


_RULES: dict[str, tuple[Callable[[str], object], str]] = {
    "date_format": (
        re.compile(rf"(?s).*%[Yy].*|{'|'.join(COUNTED_TIMES)}").fullmatch,
        f"a strptime format with a year, such as '%d/%m/%Y %H:%M', or one of {', '.join(COUNTED_TIMES)}",
    ),
    "timezone": (find_zone, "a name such as Europe/London, or an offset: -05:00"),
    "resample": (find_length, "a fixed size such as 30s, 5min, 4h, 1d or 1w"),
    "separator": (re.compile(r'(?!["\r\n])[\x01-\x7f]').fullmatch, "one character such as ';', or tab, or space"),
    "encoding": (_is_encoding, "a name such as utf-8, cp1251 or gbk"),
}


class ReadOptions(Settings):
    """How to read price files. Whatever is "auto" is worked out from the content."""

    columns: dict[str, str | int] = pydantic.Field(default={})
    """Which column is which, by name or by number from 1, such as close=Last, volume=7."""
    date_order: Literal["auto", "dmy", "mdy", "ymd"] = "auto"
    """The order of day, month and year in a date such as 04/03/2024."""
    date_format: str = "auto"
    """A strptime format such as %d%m%Y, or the unit of times that are numbers: s, ms, us, ns or excel."""
    timezone: str = ""
    """The zone of times that name none, such as America/New_York or -05:00."""
    times_at_end: bool = False
    """The times mark each bar's end, and are moved back to its start."""
    utc_days: bool = False
    """Give bars of a day or more in UTC, as shorter ones are, and not by their local dates."""
    resample: str = ""
    """Make bars of this size, such as 30s, 5min, 4h, 1d or 1w, from trades, quotes or smaller bars."""
    symbol: str = ""
    """The one symbol to read, where there are several."""
    all_symbols: bool = False
    """Read every symbol, each as a series of its own."""
    join: bool = False
    """Make one series even of files or symbols that look like different instruments."""
    adjusted: bool | Literal["auto"] = "auto"
    """Take splits, dividends and rolls out of the prices. By default that is done whenever the columns say how."""
    repeats: Literal["refuse", "first", "last"] = "refuse"
    """Which row to keep when two give different values for one time."""
    bad_bars: Literal["refuse", "drop"] = "refuse"
    """What to do with a row whose time, prices or volume are unusable."""
    separator: str = "auto"
    """The character between cells, or tab, or space."""
    decimal: Literal["auto", ".", ","] = "auto"
    """The decimal mark."""
    encoding: str = "auto"
    """The text encoding, if it is not UTF-8, UTF-16 or Windows-1252."""
    header_line: Annotated[int, pydantic.Field(ge=0)] | Literal["auto"] = "auto"
    """The number of the line with the column names, or 0 if there is none."""
    sheet: str = "auto"
    """The name of the sheet to read in a workbook, or the keys of the table in JSON."""

    @pydantic.field_validator("columns", mode="before")
    @classmethod
    def _columns_have_roles(cls, value: Any) -> Any:
        if isinstance(value, str):
            pairs = [pair.partition("=") for pair in value.split(",") if pair.strip()]
            if not all(equals for _, equals, _ in pairs):
                raise ValueError(f"columns cannot be {value!r}. Write pairs such as close=Last,volume=7.")
            value = {role.strip(): column.strip() for role, _, column in pairs}
        for role in value if isinstance(value, dict) else ():
            if role not in ROLES:
                raise ValueError(f"columns has no role {role!r}. {suggest(str(role), ROLES)}")
        return value

    @pydantic.field_validator("separator")
    @classmethod
    def _separator_has_a_name(cls, value: str) -> str:
        return {"tab": "\t", "\\t": "\t", "space": " "}.get(value, value)

    @pydantic.field_validator(*_RULES)
    @classmethod
    def _text_is_usable(cls, value: str, info: pydantic.ValidationInfo) -> str:
        is_usable, wanted = _RULES[name := str(info.field_name)]
        if value != cls.model_fields[name].default and not is_usable(value):
            raise ValueError(f"{name} cannot be {value!r}. Give {wanted}.")
        return value

    @pydantic.model_validator(mode="after")
    def _one_way_with_symbols(self) -> "ReadOptions":
        if self.all_symbols and (self.symbol or self.join):
            raise ValueError(f"all_symbols and {'symbol' if self.symbol else 'join'} cannot both be set. Choose one.")
        return self


@dataclass
class ReadReport:
    """Collects how each file was read, which rows were dropped, and the warnings to give."""

    files: dict[str, Format] = field(default_factory=dict)
    formats: tuple[Format, ...] = ()
    """The formats to read later files with: those of the `files`, and earlier ones of other headers."""
    given: set[str] = field(default_factory=set)
    """The columns of the bars that the tables had, as opposed to those filled in."""
    dropped: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def warn(self) -> None:
        for message in dict.fromkeys(self.warnings):
            warn(message)

    def drop(self, count: int, reason: str, first: str) -> None:
        """Record `count` rows dropped for one reason. `first` says where the first of them is."""
        self.dropped.append({"rows": count, "reason": reason, "first": first})
        self.warnings.append(
            f"Dropped {counted(count, 'row')} {reason}{', the first' if count > 1 else ''} at {first}."
        )


def option(name: str, value: str | bool | Mapping[str, str | int] = True) -> str:
    """Format an option for a message: as in Python, then as on the command line."""
    flag = "--" + name.replace("_", "-")
    if isinstance(value, bool):
        return f"{name}={value} ({flag if value else '--no-' + flag[2:]})"
    text = value if isinstance(value, str) else ",".join(f"{role}={column}" for role, column in value.items())
    typed = text if re.fullmatch(r"[\w.,=/:%+-]+", text) else repr(text)
    return f"{name}={value!r} ({flag} {typed})"
