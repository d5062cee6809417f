"""The data that the market's rules work on: bars, accounts, fills and ledgers.

An account always holds A named assets, and chooses P positions of `market.legs` assets each. A single instrument is a
portfolio of one, and a pair is one position with two legs.

Arrays are float64: [B, A] for a value of each asset, and [B, 1] for a value of the whole account. Values that only some
markets need are kept in dicts, so that they cost the other markets' compiled loops nothing.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import reduce
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import optree

from btprep.data.instruments import as_given, is_lone
from btprep.data.names import identifier
from btprep.errors import DataError, suggest
from btprep.market.settings import EXITS, Market
from btprep.market.terms import TERMS

Array = Any
Nest = Any  # arrays in tuples and dicts

EQUITY_FLOOR = 1e-3  # of the starting cash

# The keys of `Account.working`, which are part of the saved format. An exit that is an expression adds two keys: its
# name, for the distance in force, and NEXT + its name, for the distance of a position that opens on the next bar.
UNSIZED = "unsized"  # the target before volatility targeting, the user's sizers and the caps
POSITION = "position"  # the position that the strategy last chose
LIMIT = "limit"  # the price of the order, or 0 for a market order
BEST = "best"  # the best close since the position opened, or 0 before the first
NEXT = "next_"
PRICE_KEYS = LIMIT, BEST  # the entries that a split rescales
UNSET_DISTANCE = 1e9  # an exit's distance until its expression has a value. No price reaches it.
# For the volatility of a whole portfolio: each asset's weight before the common factor, and the running sums [B, 1].
RISK_WEIGHTS = "risked"
RISK_SUMS = "risk_squares", "risk_weights", "risk_years", "risk_confidence"

# The value of a bar's attribute where `Bar.varying` lacks it. The entries after the terms are derived from the bars.
BAR_DEFAULTS = {name: np.float64(value) for name, (_, value) in TERMS.items() if value is not None} | {
    "days": np.float64(0),  # calendar days since the asset's last bar
    "elapsed": np.float64(0),  # calendar days since the account's last bar
    "ratio": np.float64(1),  # restates earlier prices for a split, a dividend or a roll between the last bar and this
    "scale": np.float64(1),  # traded price / adjusted price
    "recovery": np.float64(1),  # the fraction of its last close that a delisted asset is sold for
    "sizing": np.float64(1),  # target volatility / the asset's volatility
}


class Bar(NamedTuple):
    """A bar's traded prices, and the terms of trade on it. Where an asset lacks the bar, its last close stands in.

    Each entry of `varying` is also an attribute, as in `bar.fee`.
    """

    open: Array
    high: Array
    low: Array
    close: Array
    hedge: Array  # a pair's units of each leg, for one unit of the spread
    present: Array  # bool
    in_hours: Array  # bool: a position may be chosen at this close
    varying: Mapping[str, Array] = {}

    def __getattr__(self, name: str) -> Array:
        if name in self.varying:
            return self.varying[name]
        if name in BAR_DEFAULTS:
            return BAR_DEFAULTS[name]
        raise AttributeError(f"The bar has no {name!r}. A cost or a sizer lists what else it reads in its `terms`.")

    def has(self, *names: str) -> bool:
        """Return whether the bar carries any of these entries. The answer is known when a graph is traced."""
        return not self.varying.keys().isdisjoint(names)

    def plus(self, **entries: Array) -> "Bar":
        """Return a copy with more entries."""
        return self._replace(varying={**self.varying, **entries})

    def without(self, name: str) -> "Bar":
        """Return a copy in which this term has no effect."""
        return self._replace(varying={key: x for key, x in self.varying.items() if key != name})

    def for_valuing(self) -> "Bar":
        """Return a bar with only what is needed to value a holding at the close, which is quicker to copy."""
        kept = {name: x for name, x in self.varying.items() if name == "point_value"}
        return Bar(None, None, None, self.close, None, None, None, kept)

    def value(self, units: Array, price: Array) -> Array:
        """Return the value of these units at this price, in the account's money."""
        return units * price * self.point_value if "point_value" in self.varying else units * price

    @property
    def can_fill(self) -> Array:
        return self.present & self.tradable if "tradable" in self.varying else self.present

    @property
    def adjusted_close(self) -> Array:
        """The close that features see, whose changes are returns."""
        return self.close / self.scale if "scale" in self.varying else self.close


class Account(NamedTuple):
    """An account as it stands at a bar's close."""

    target: Array  # [B, A] the fraction of equity last asked for
    ordered: Array  # [B, A] that target in units, which are held once the order has filled
    barred: Array  # [B, A] the side, 1 or -1, that an exit closed and the strategy still asks for; or 0
    size: Array  # [B, A] units held
    entry: Array  # [B, A] their average entry price
    bars_held: Array  # [B, A] bars since the strategy last changed its position
    cash: Array  # [B, 1] equity less the value of what is held, futures included
    equity: Array  # [B, 1]
    peak: Array  # [B, 1] the highest equity so far
    last_return: Array  # [B, 1] the log return over the last bar, net of costs
    mean_return: Array  # [B, 1] the moving average of `last_return`
    mean_square: Array  # [B, 1] the moving average of `last_return ** 2`
    age: Array  # [B, 1] bars since the account was opened
    halted: Array  # [B, 1] bool: ruin or a limit has ended trading for good
    working: Mapping[str, Array] = {}  # [B, A] the state of the sizers and of resting orders

    @property
    def unsized(self) -> Array:
        """The target before volatility targeting, the user's sizers and the caps."""
        return self.working.get(UNSIZED, self.target)

    def with_working(self, values: Mapping[str, Array]) -> "Account":
        """Return a copy with these entries of `working` updated. Keys that the market does not use are ignored."""
        return self._replace(working={name: values.get(name, x) for name, x in self.working.items()})


# The names of an Account's fields in saved runs and traders' states, in order. Never change them.
STORED_NAMES = (
    *("target", "ordered", "barred", "size", "entry", "bars_held"),
    *("cash", "equity", "peak", "last_return", "mean_return", "mean_square", "age", "halted"),
)
STORED_WORKING = "working."


class Holdings(NamedTuple):
    """What an account owns, as the simulator, backtrader or a real broker reports it."""

    size: Array
    entry: Array
    cash: Array


class Fill(NamedTuple):
    """What one type of order traded on a bar."""

    size: Array  # [B, A] units bought, or sold if negative; 0 where nothing traded
    price: Array
    quote: Array  # the price before slippage


Fills = Mapping[str, Fill]  # one bar's, by the type of order
OWN_ORDERS = "market", "limit"  # the types that a strategy's order can have
FORCED_ORDERS = "liquidation", "delisting"
ORDER_TYPES = *OWN_ORDERS, *EXITS, *FORCED_ORDERS  # in the order of their fills within a bar
MAKER_ORDERS = "limit", "take_profit"

# One bar's costs for each asset, in money: {order type or HOLDING: {name of the cost: amount}}.
Charges = Mapping[str, Mapping[str, Array]]
HOLDING = "holding"


class Ledger(NamedTuple):
    """The outcome of one bar for B accounts, or of N bars for one account, in which case arrays are [N, A] and [N, 1].

    Row n of a backtest holds what followed the decision at close n: the fills, and the account at the next close. No
    bar follows the last decision, so only the target of the last row has a meaning.
    """

    after: Account
    fills: Fills
    charges: Charges
    turnover: Array  # [B, 1] the value traded, in money
    position: Array = ()  # [B, P] what the strategy had asked for, which a backtest adds


def rests_orders(market: Market) -> bool:
    """Return whether the market has limit orders or exits that can fill within a bar."""
    return market.limit_offset is not None or bool(market.intrabar and market.exits)


def open_accounts(market: Market, count: int, assets: int = 1) -> Account:
    """Return `count` flat accounts that hold the starting cash."""
    flat, zero = np.zeros((count, assets)), np.zeros((count, 1))
    cash = zero + market.cash
    refits = market.allocation_in_force == "scaled" and not market.fixed_universe
    resizes = market.target_volatility or market.sizing or market.max_weight or market.max_leverage
    needs = {UNSIZED: refits or resizes, POSITION: refits, LIMIT: market.limit_offset is not None}
    working = {name: flat for name, needed in (needs | {BEST: market.trailing_stop}).items() if needed}
    varying_exits = [name for name in EXITS if name in market.expressions]
    working |= {prefix + name: flat + UNSET_DISTANCE for name in varying_exits for prefix in ("", NEXT)}
    if market.portfolio and market.target_volatility and market.volatility_of == "account":
        working |= {RISK_WEIGHTS: flat} | dict.fromkeys(RISK_SUMS, zero)
    return Account(flat, flat, flat, flat, flat, flat, cash, cash, cash, zero, zero, zero, zero, zero > 0, working)


def added(terms: Iterable[Array]) -> Array:
    """Add up some arrays, without the 0 that `sum` starts from."""
    return reduce(operator.add, terms)


def total(xp: ModuleType, per_asset: Array) -> Array:
    """Add up over an account's assets: [..., A] -> [..., 1]."""
    return xp.sum(per_asset, axis=-1, keepdims=True)


def floored(xp: ModuleType, market: Market, equity: Array) -> Array:
    """Return the equity with a positive floor, so that ratios stay finite when a gap wipes the account out."""
    return xp.maximum(equity, EQUITY_FLOOR * market.cash)


def account_to_arrays(account: Account, prefix: str) -> dict[str, np.ndarray]:
    *fields, working = account
    named = dict(zip(STORED_NAMES, fields, strict=True)) | {STORED_WORKING + name: x for name, x in working.items()}
    return {prefix + name: values for name, values in named.items()}


def account_from_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> Account:
    inner = prefix + STORED_WORKING
    working = {name.removeprefix(inner): x for name, x in arrays.items() if name.startswith(inner)}
    return Account._make([*(arrays[prefix + name] for name in STORED_NAMES), working])


def rows_of(nest: Nest, rows: Any) -> Nest:
    """Index every array of a bar, an account or a ledger with `rows`."""
    return optree.tree_map(lambda x: x[rows], nest)


def concatenate_rows(parts: Sequence[Nest]) -> Nest:
    """Concatenate bars, accounts or ledgers along their first axis."""
    return parts[0] if len(parts) == 1 else optree.tree_map(lambda *xs: np.concatenate(xs), *parts)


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
