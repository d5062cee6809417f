"""Says which instruments and columns a trader takes, and where each lies in one time's table of bars, [I, F].

There are B accounts of A assets each, and each account chooses P positions, so there are V = B * P positions in all.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from btprep.data.bar_rules import COLUMNS
from btprep.data.instruments import is_lone, of_symbol
from btprep.data.names import BOOKKEEPING, identifier
from btprep.errors import ConfigError, DataError
from btprep.market import Market
from btprep.market.settings import OPTIONAL_COLUMNS
from btprep.market.state import Accounts, first_leg, traded_symbols

TIME = "time"  # the column in which features read each bar's start

Frames = Mapping[int, pd.DataFrame]  # bars by their row of the table
Given = TypeVar("Given")


class Requirements(NamedTuple):
    """The columns and the history that an agent needs of its bars."""

    columns: tuple[str, ...]  # that the bars must have
    columns_read: tuple[str, ...]  # by its features, perhaps with the time
    market_columns: tuple[str, ...]  # read by the market's expressions
    warmup: int  # bars before its first decision
    cross_sectional: bool  # whether a feature compares the assets
    term_columns: Mapping[str, str]  # the column of each of the market's terms that is read from one
    zone_error: str  # what to say of times with no zone, if a feature reads a local clock

    @property
    def reads_others(self) -> bool:
        """Whether a feature reads a column of another instrument, as in "spx.close"."""
        return any("." in name for name in self.columns)


class SymbolLayout:
    """Lays out the table for a strategy. Its `symbols` are those `traded`, then any that only the features read."""

    def __init__(self, requirements: Requirements, market: Market, traded: Sequence[str]) -> None:
        self.traded = self.symbols = tuple(traded)
        self.named = bool(market.named_symbols)  # if so, other symbols' bars are passed over, as in a backtest
        read = [name for name in (*requirements.columns_read, *requirements.market_columns) if name != TIME]
        if is_lone(traded) and requirements.reads_others:
            raise DataError(
                f"The policy reads {next(name for name in requirements.columns if '.' in name)!r}, a column of another "
                "instrument, which these bars lack. Pass it beside them, under the symbol that it had in training."
            )
        for reference in _referenced_symbols(read):
            if self.find(reference) is None:
                self.symbols += (reference,)

        self.referenced = {at for at in map(self.find, _referenced_symbols(read)) if at is not None}
        self.removed: tuple[str, ...] = ()
        self.active = set(range(len(self.symbols)))  # the rows whose bars are still of use

        self.labels = Accounts(market, traded)
        self.accounts = np.arange(len(traded)).reshape(len(self.labels.symbols), -1)  # [B, A]
        # The instrument whose bars each position's features read.
        self.position_rows = first_leg(market, self.accounts).ravel().tolist()
        references = [self.find(name) for name in _referenced_symbols(requirements.columns_read)]
        # A position's features begin once its legs, and all the instruments that they read, have had a bar.
        self.required_rows = np.array([[*legs, *references] for legs in self.accounts.reshape(-1, market.legs)])

        self.terms = requirements.term_columns
        of_traded = {"close", *self.terms.values()}
        self.required_columns = [set(of_traded) if symbol in traded else {"close"} for symbol in self.symbols]
        for instrument, column in (self._source(owner, name) for owner in self.position_rows for name in read):
            self.required_columns[instrument].add(column)
        self.columns = (*COLUMNS, *sorted(set().union(*self.required_columns) - set(COLUMNS)))
        # The features keep `columns`. A table also has the optional columns, such as dividends.
        self.fields = tuple(dict.fromkeys([*self.columns, *BOOKKEEPING, *OPTIONAL_COLUMNS]))
        self.no_report = np.full((3, *self.accounts.shape), np.nan)

    def for_trader(self, named: bool, removed: Collection[str]) -> "SymbolLayout":
        """Return a copy for a trader whose user may have `named` its symbols, and has `removed` some since."""
        layout = copy.copy(self)
        layout.named, layout.removed = self.named or named, tuple(removed)
        layout.active = {at for at, name in enumerate(self.symbols) if name not in removed or at in self.referenced}
        return layout

    def find(self, symbol: str) -> int | None:
        """Return the symbol's row of the table, if it has one. Features and markets may spell it in lower case."""
        if symbol in self.symbols:
            return self.symbols.index(symbol)
        alike = (at for at, own in enumerate(self.symbols) if identifier(own) == symbol or own == identifier(symbol))
        return next(alike, None)

    def place(self, bars: Mapping[str, Given | None]) -> dict[int, Given]:
        """Key each symbol's bars by its row of the table. Those that have no row are passed over, or refused."""
        placed: dict[int, Given] = {}
        for symbol, given in bars.items():
            if (at := self.find(symbol)) is not None:
                if given is not None and at in self.active:
                    placed[at] = given
            elif is_lone([symbol, *self.traded]):
                form = "without a symbol" if symbol else "as {symbol: bar}"
                raise DataError(f"This trader began with bars {form}, so all must come that way.")
            elif not self.named:
                raise DataError(
                    f"This trader trades {', '.join(self.traded)}, and has no place for {symbol!r}. Bring it in with "
                    "trader.add (--add), or name those to trade with agent.live(symbols=[...]) or --symbols."
                )
        return placed

    def cells(self, names: Sequence[str]) -> np.ndarray:
        """Return the indices [V, len(names)] of these columns by position, in a flat table followed by the time."""

        def cell(owner: int, name: str) -> int:
            if name == TIME:
                return len(self.symbols) * len(self.columns)
            instrument, column = self._source(owner, name)
            return instrument * len(self.columns) + self.columns.index(column)

        return np.array([[cell(owner, name) for name in names] for owner in self.position_rows])

    def _source(self, owner: int, name: str) -> tuple[int, str]:
        """Return the row and the column that a name such as "close" or "spx.close" means to the `owner`'s features."""
        reference, _, column = name.rpartition(".")
        found = self.find(reference) if reference else None
        return owner if found is None else found, column


def symbols_to_trade(market: Market, asked: Sequence[str] | None, given: Collection[str]) -> tuple[str, ...]:
    """Return the symbols that are `asked` for, or else those that a backtest of the `given` ones would trade."""
    if asked is not None:
        if market.pair:
            raise ConfigError(f"The agent trades the pair {' and '.join(market.pair)}, so leave out symbols.")
        market = Market(**{**dict(market), "symbols": asked})
        if not market.symbols:
            raise ConfigError("symbols is empty. Name those to trade, or leave it out.")
        if is_lone(given):
            raise DataError(f"The symbols {list(market.symbols)} are traded, so give bars as {{symbol: bar}}.")
    spellings = {spell(symbol) for spell in (identifier, str) for symbol in given}
    yet_to_come = [name for name in market.named_symbols if name not in spellings]
    if not given and not yet_to_come:
        raise ConfigError("The agent was trained on one instrument. Name those to trade, with symbols (--symbols).")
    return tuple(traded_symbols(market, [*given, *yet_to_come]))


def _referenced_symbols(columns: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] for name in columns if "." in name))


def tables_of(layout: SymbolLayout, frames: Frames, times: pd.DatetimeIndex) -> np.ndarray:
    """Lay out the bars at these times as [N, I, F]."""
    tables = np.full((len(times), len(layout.symbols), len(layout.fields)), np.nan)
    for instrument, frame in frames.items():
        require_columns(layout, instrument, frame.columns, ())
        tables[:, instrument] = frame.loc[times[0] : times[-1]].reindex(times, columns=layout.fields)
    return tables


def require_columns(layout: SymbolLayout, instrument: int, given: Collection[str], optional: Collection[str]) -> None:
    for name in sorted(layout.required_columns[instrument]):
        if name not in given and name not in (*optional, "raw_close"):
            raise DataError(
                f"The agent reads the column {name!r}{of_symbol(layout.symbols[instrument])}, but these bars have only "
                f"{', '.join(given)}. Use bars with the columns that it was trained on."
            )
