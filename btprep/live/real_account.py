"""A real account as `btprep predict` is told of it: in numbers, or by the names of columns of the bars."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from btprep.data.instruments import by_symbol, of_symbol
from btprep.data.names import identifier
from btprep.errors import ConfigError, DataError, quoted, suggest

Figure: TypeAlias = float | dict[str, float] | str  # text is the name of a column
Bars: TypeAlias = Mapping[str, Mapping[str, float]]  # those of one time, by symbol


@dataclass(frozen=True)
class RealAccount:
    """Where to find the `units`, the `equity` and perhaps the `entry` that `Trader.step` takes."""

    figures: Mapping[str, Figure]

    @classmethod
    def from_flags(cls, **flags: str | None) -> Self | None:
        figures = {name: _figure(name, text) for name, text in flags.items() if text is not None}
        if figures and not {"units", "equity"} <= figures.keys():
            raise ConfigError("A real account needs both --units and --equity, as a position is one over the other.")
        return cls(figures) if figures else None

    @property
    def is_of_now(self) -> bool:
        """Whether it has a number, which can be true only of the last bar."""
        return not all(isinstance(figure, str) for figure in self.figures.values())

    def at(self, bars: Bars, held: Any, one_account: bool) -> dict[str, Any]:
        """The arguments for the step on these bars, or none if their cells are blank.

        `held` is the trader's own, which stands for a symbol that has no bar.
        """
        held = by_symbol(held)
        cells = {name: _cells(name, x, bars, held) for name, x in self.figures.items() if isinstance(x, str)}
        needed = [x for name in ("units", "equity") for x in cells.get(name, {}).values()]
        if needed and all(map(math.isnan, needed)):
            return {}
        found: dict[str, Any] = dict(self.figures)
        for name, own in cells.items():
            found[name] = (held if name == "units" else dict.fromkeys(held, math.nan)) | own
        if one_account and "equity" in cells:
            found["equity"] = next((x for x in cells["equity"].values() if not math.isnan(x)), math.nan)
        return found


def _cells(flag: str, column: str, bars: Bars, traded: Mapping[str, float]) -> dict[str, float]:
    name = identifier(column)
    for symbol, bar in bars.items():
        if symbol in traded and name not in bar:
            raise DataError(
                f"--{flag} is {quoted(column)}, which is neither a number nor a column of the bars{of_symbol(symbol)}. "
                f"{suggest(name, bar)}"
            )
    return {symbol: bar[name] for symbol, bar in bars.items() if symbol in traded}


def _figure(flag: str, text: str) -> Figure:
    """Read "12.5", "eth=2,btc=-1" or the name of a column."""
    if not text.strip():
        raise ConfigError(f"--{flag} is empty, as if the broker had not answered. Give a number or a column's name.")
    try:
        if "=" not in text:
            return float(text)
        return {symbol.strip(): float(number) for symbol, _, number in (x.rpartition("=") for x in text.split(","))}
    except ValueError:
        if "=" in text:
            raise ConfigError(f"--{flag} cannot be {quoted(text)}. Write pairs such as eth=2,btc=-0.5.") from None
        return text
