"""Which instruments and columns a trader is fed, and where each lies in one time's table of bars, [I, C].

There are B accounts of A assets each, and each account chooses P positions, so there are V = B * P views.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from btprep.data.instruments import NAMELESS
from btprep.data.io.checks import COLUMNS
from btprep.data.names import identifier
from btprep.errors import ConfigError, DataError
from btprep.layers.base import TIME
from btprep.layers.features import columns_named
from btprep.market import Column, Market
from btprep.market.panels import TERMS, traded_symbols
from btprep.simulation.cache import require_columns
from btprep.strategies.policies import Policy


class SymbolLayout:
    """`symbols` are those `traded`, then any that only lend their columns to the features."""

    def __init__(self, policy: Policy, market: Market, traded: Sequence[str]) -> None:
        self.traded = self.symbols = tuple(traded)
        self.hedge_columns = columns_named(market.hedge_ratio) if isinstance(market.hedge_ratio, str) else []
        read = [name for name in (*policy.columns_read, *self.hedge_columns) if name != TIME]
        if self.traded == (NAMELESS,):
            require_columns(policy, [name for name in policy.columns if "." not in name])
        for lender in _lenders(read):
            self.symbols += (lender,) if self.find(lender) is None else ()

        together = market.portfolio or market.pair
        self.accounts = np.arange(len(traded)).reshape((1, -1) if together else (-1, 1))  # [B, A]
        self.owners = (self.accounts[:, :1] if market.pair else self.accounts).ravel().tolist()  # of each view
        shared = [self.find(name) for name in (*_lenders(policy.columns_read), *(traded if market.pair else ()))]
        self.awaited = np.array([[owner, *shared] for owner in self.owners])  # a view begins once all these have

        settings = {term: getattr(market, term) for term in TERMS}
        self.terms = {term: identifier(x.name) for term, x in settings.items() if isinstance(x, Column)}
        self.needs = [{"close", *(self.terms.values() if symbol in traded else ())} for symbol in self.symbols]
        for instrument, column in (self._source(owner, name) for owner in self.owners for name in read):
            self.needs[instrument].add(column)
        self.columns = (*COLUMNS, *sorted(set().union(*self.needs) - set(COLUMNS)))

    def find(self, symbol: str) -> int | None:
        """Features and markets may spell a symbol in lower case."""
        if symbol in self.symbols:
            return self.symbols.index(symbol)
        alike = (at for at, own in enumerate(self.symbols) if identifier(own) == symbol or own == identifier(symbol))
        return next(alike, None)

    def cells(self, names: Sequence[str]) -> np.ndarray:
        """Where each view has these columns, [V, len(names)], in a flattened table with the time after it."""

        def cell(owner: int, name: str) -> int:
            if name == TIME:
                return len(self.symbols) * len(self.columns)
            instrument, column = self._source(owner, name)
            return instrument * len(self.columns) + self.columns.index(column)

        return np.array([[cell(owner, name) for name in names] for owner in self.owners])

    def _source(self, owner: int, name: str) -> tuple[int, str]:
        lender, _, column = name.rpartition(".")
        found = self.find(lender) if lender else None
        return owner if found is None else found, column


def symbols_to_trade(market: Market, asked: Sequence[str] | None, given: Collection[str]) -> tuple[str, ...]:
    """Those `asked` for, or else those that a backtest of the `given` instruments would trade."""
    if asked is not None:
        if market.pair:
            raise ConfigError(f"The agent trades the pair {' and '.join(market.pair)}, so leave out symbols.")
        market = Market(**{**dict(market), "symbols": asked})
        if not market.symbols:
            raise ConfigError("symbols is empty. Name those to trade, or leave it out.")
        if NAMELESS in given:
            raise DataError(f"The symbols {list(market.symbols)} are traded, so give bars as {{symbol: bar}}.")
    spellings = {spell(symbol) for spell in (identifier, str) for symbol in given}
    yet_to_come = [name for name in market.pair or market.symbols if name not in spellings]
    if not given and not yet_to_come:
        raise ConfigError("The agent was trained on one instrument. Name those to trade, with symbols (--symbols).")
    return tuple(traded_symbols(market, dict.fromkeys([*given, *yet_to_come])))


def of_symbol(symbol: str) -> str:
    return "" if symbol == NAMELESS else f" of {symbol}"


def _lenders(columns: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] for name in columns if "." in name))


def tables_of(layout: SymbolLayout, frames: Mapping[int, pd.DataFrame], times: pd.DatetimeIndex) -> np.ndarray:
    """[N, I, C] at these times."""
    tables = np.full((len(times), len(layout.symbols), len(layout.columns)), np.nan)
    for instrument, frame in frames.items():
        require_fed(layout, instrument, frame.columns, ())
        tables[:, instrument] = frame.loc[times[0] : times[-1]].reindex(times, columns=layout.columns)
    return tables


def require_fed(layout: SymbolLayout, instrument: int, given: Collection[str], optional: Collection[str]) -> None:
    for name in sorted(layout.needs[instrument]):
        if name not in given and name not in optional:
            raise DataError(
                f"The agent reads the column {name!r}{of_symbol(layout.symbols[instrument])}, but these bars have only "
                f"{', '.join(given)}. Use bars with the columns that it was trained on."
            )
