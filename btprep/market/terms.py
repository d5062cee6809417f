"""Terms of trade, such as a fee or a multiplier: the forms in which users give them, and their ranges."""

import re
from collections.abc import Callable, Mapping, Sequence
from math import isfinite, isnan
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from btprep._docstrings import lists_its_fields
from btprep._runtime.settings import Settings
from btprep.data.names import identifier
from btprep.errors import ConfigError, DataError, quoted

Array = Any
Symbols: TypeAlias = Sequence[str] | np.ndarray  # [A] or [n, A]


@lists_its_fields
class Column(Settings):
    """A term of trade that is read from a column of the bars. With a scale of 1, the name alone will do.

    Example:
        bp.Market(spread=bp.Column(name="spread", scale=0.00001))
    """

    name: str
    """The column of the bars."""
    scale: float = 1.0
    """Multiplies its values, as for a spread that is written in points."""


Given: TypeAlias = float | dict[str, float] | Column | str  # text is a feature expression


class Allowed(NamedTuple):
    """The values that a term may take, and the rule's wording in an error."""

    allows: Callable[[Array], Array]
    rule: str


ANY = Allowed(lambda x: abs(x) < np.inf, "must be a finite number")
POSITIVE = Allowed(lambda x: (x > 0) & (x < np.inf), "must be positive and finite")
NOT_NEGATIVE = Allowed(lambda x: (x >= 0) & (x < np.inf), "must be finite, and cannot be negative")
FRACTION = Allowed(lambda x: (x >= 0) & (x < 1), "must be a finite fraction of the fill's value, from 0 up to 1")
RATE = Allowed(lambda x: abs(x) < 1, "must be a finite fraction, between -1 and 1")

# The settings of a market that are terms: the range of each, and the value at which it has no effect, if there is one.
TERMS: dict[str, tuple[Allowed, float | None]] = {
    "fee": (FRACTION, 0.0),
    "maker_fee": (RATE, None),
    "unit_fee": (NOT_NEGATIVE, 0.0),
    "slippage": (FRACTION, 0.0),
    "spread": (NOT_NEGATIVE, 0.0),
    "interest": (NOT_NEGATIVE, 0.0),
    "margin_rate": (NOT_NEGATIVE, None),
    "cash_rate": (RATE, 0.0),
    "funding": (RATE, 0.0),
    "lot": (NOT_NEGATIVE, 0.0),
    "multiplier": (POSITIVE, 1.0),
    "fx": (POSITIVE, 1.0),
    "futures": (ANY, 0.0),
    "band": (NOT_NEGATIVE, 0.0),
    "universe": (ANY, None),
}
ONE_OFF_TERMS = {"funding"}  # a blank is 0 for these. Any other term is filled forward.


class Term(NamedTuple):
    """One term of trade, which has a value for each asset on each bar."""

    name: str
    given: Given

    @property
    def range(self) -> Allowed:
        return TERMS.get(self.name, (ANY,))[0]

    @property
    def column(self) -> str | None:
        """The column of the bars that the term is read from, or None."""
        return identifier(self.given.name) if isinstance(self.given, Column) else None

    @property
    def varies(self) -> bool:
        """Whether the term may change from bar to bar."""
        return isinstance(self.given, Column | str)

    def values(self, symbols: Symbols, columns: Mapping[str, Array], readings: Mapping[str, Array]) -> Array:
        """Resolve the term to an array that broadcasts to [n, A], in which a blank is NaN.

        `readings` has the value of each of the market's expressions.
        """
        if isinstance(self.given, Column):
            return self.given.scale * columns[identifier(self.given.name)]
        if isinstance(self.given, str):
            return readings[self.name]
        if isinstance(self.given, dict):
            return np.vectorize(self._of_symbol, [float])(symbols)
        return np.float64(self.given)

    def _of_symbol(self, symbol: str) -> float:
        assert isinstance(self.given, dict)
        for name in (symbol, identifier(symbol)):
            if name in self.given:
                return self.given[name]
        if not symbol:
            raise DataError(f"The {self.name} is given by symbol, so give the bars as {{symbol: DataFrame}}.")
        raise DataError(
            f"The {self.name} is given by symbol, but not for {quoted(symbol)}, which is traded. Add it, or leave it "
            "out with Market(symbols=...)."
        )


def parse_term(name: str, value: Any) -> Given:
    """Check a term as a user wrote it, and return it in its standard form."""
    value = _from_series(name, value) if hasattr(value, "to_dict") else value
    if isinstance(value, Column):
        return value
    if isinstance(value, str):
        return _from_text(name, value)
    if not isinstance(value, Mapping):
        return _number(name, name, value)
    if any(isinstance(x, str) for x in value.values()) and value.keys() & {"name", "scale", "column"}:
        return Column(**value)
    known = {str(symbol): x for symbol, x in value.items() if not (x is None or (isinstance(x, float) and isnan(x)))}
    return {symbol: _number(name, f"{name}[{quoted(symbol)}]", x) for symbol, x in known.items()}


def _from_series(name: str, table: Any) -> dict:
    """Convert a Series by symbol to a dict. A Series by time is refused, since it belongs among the bars."""
    if table.ndim > 1 or hasattr(table.index, "tz"):
        raise ConfigError(
            f"{name} is a table by time, but a Series must be by symbol. Put its values in a column of the bars, and "
            "give that column's name."
        )
    if table.index.has_duplicates:
        raise ConfigError(f"{name} has the symbol {quoted(table.index[table.index.duplicated()][0])} twice. Keep one.")
    return table.to_dict()


def _from_text(name: str, text: str) -> Given:
    """Parse text as an expression if it has an operator or a bracket, and otherwise as the name of a column."""
    if re.fullmatch(r"[\d\s.eE+-]*", text) and not text.strip().isalpha():
        raise ConfigError(f"{name} is {text!r}, but must be a number without quotes, or read some column.")
    is_expression = re.search(r"[^\w\s]|\s(and|or)\s|^not\s", text)
    return text if is_expression else Column(name=text)


def _number(name: str, label: str, value: Any) -> float:
    if not isinstance(value, Real | np.bool_):
        raise ConfigError(
            f"Market cannot take {label} = {value!r:.200}. It must be a number, a dict or a Series by symbol of "
            "numbers, the name of a column, or a feature expression."
        )
    allowed = Term(name, 0.0).range
    if not (isfinite(value) and allowed.allows(float(value))):
        raise ConfigError(f"Market cannot take {label} = {value!r}. It {allowed.rule}.")
    return float(value)
