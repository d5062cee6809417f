"""Maps between assets, positions and accounts, and puts their values in the forms that users see.

Inside btprep, an account always holds A named assets, and chooses P positions of `market.legs` assets each. A single
instrument is a portfolio of one, and a pair is one position with two legs.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import Any

from btprep.data.instruments import as_given, is_lone
from btprep.data.names import identifier
from btprep.errors import DataError, suggest
from btprep.market.settings import Market
from btprep.market.state import Array


def per_position(market: Market, per_asset: Array, combine: Callable[[Array, Array], Array] = operator.add) -> Array:
    """Reduce over each position's legs with `combine`, which adds by default: [..., A] -> [..., P]."""
    legs = market.legs
    return per_asset if legs == 1 else reduce(combine, [per_asset[..., leg::legs] for leg in range(legs)])


def first_leg(market: Market, per_asset: Array) -> Array:
    """Take each position's first leg, for a value that its legs have in common: [..., A] -> [..., P]."""
    return per_asset[..., :: market.legs] if market.pair else per_asset


def count_assets(per_asset: Array) -> int:
    """Return the length of the last axis. A NumPy scalar counts as one asset."""
    return (1, *per_asset.shape)[-1]


def traded_symbols(market: Market, symbols: Collection[str]) -> list[str]:
    """Return the symbols that the market trades, in the market's order and as the bars spell them."""
    if is_lone(symbols) and market.one_account:
        raise DataError(
            "A portfolio or a pair needs several instruments, but this is one. Pass {symbol: DataFrame}, or files "
            "of several symbols."
        )
    if is_lone(symbols) or not market.named_symbols:
        return list(symbols)
    spellings = {spell(symbol): symbol for spell in (identifier, str) for symbol in symbols}
    for name in market.named_symbols:
        if name not in spellings:
            raise DataError(f"The market trades {name!r}, but the bars lack it. {suggest(name, symbols)}")
    return [spellings[name] for name in market.named_symbols]


class Accounts:
    """Groups the `traded` symbols into accounts. `symbols` has a tuple of symbols for each account.

    The methods take a value for each account, position or asset, and return what users see: `{symbol: value}`, or the
    bare value where there can be only one.
    """

    def __init__(self, market: Market, traded: Sequence[str]) -> None:
        self._market, self._traded = market, tuple(traded)
        self.symbols = [self._traded] if market.one_account else [(symbol,) for symbol in traded]

    def by_account(self, values: Sequence[Any]) -> Any:
        return values[0] if self._market.one_account else self.by_asset(values)

    def by_position(self, values: Sequence[Any]) -> Any:
        return values[0] if self._market.pair else self.by_asset(values)

    def by_asset(self, values: Sequence[Any]) -> Any:
        return as_given(dict(zip(self._traded, values, strict=True)))


def names_positions(market: Market) -> bool:
    """Return whether an account's tables and observations have a column or an axis for each position."""
    return market.portfolio
