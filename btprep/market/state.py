"""What the market's rules work on: a bar, an account, and the fills and costs that lead from one account to the next.

Everything is float64. What belongs to an asset is [B, A], and what belongs to a whole account is [B, 1]. What only some
markets need is kept in dicts, which are empty in the others and then cost a compiled loop nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from btprep.market.settings import EXITS, Market

Array = Any
Nest = Any  # arrays in tuples and dicts

# The keys of `Account.working`, which saved files hold. Each exit that is an expression has two more: its own name for
# the share in force, and that name after NEXT for the share that a position opened on the next bar will have.
UNSIZED = "unsized"  # the target before volatility targeting
LIMIT = "limit"  # the price of the order, or 0 for a market order
BEST = "best"  # the best close since the position opened, or 0 before the first
NEXT = "next_"
PRICE_KEYS = LIMIT, BEST  # which a split rescales
UNREAD = 1e9  # a share that no price reaches, until the expression has been read

SIZING = "sizing"  # in `Bar.varying`: what volatility targeting multiplies a position by


class Bar(NamedTuple):
    """A bar's prices, and the terms of trade on it. Where an asset lacks the bar, its last close stands in."""

    open: Array
    high: Array
    low: Array
    close: Array
    fee: Array
    slippage: Array
    spread: Array
    interest: Array
    funding: Array
    lot: Array
    days: Array  # calendar days since the asset's last bar
    hedge: Array  # a pair's units of each leg, for one unit of the spread
    present: Array  # bool
    in_hours: Array  # bool: a position may be chosen at this close
    varying: Mapping[str, Array] = {}  # the market's other settings that are columns or expressions

    def setting(self, market: Market, name: str) -> Array:
        """A setting of the market on this bar, whether it is a number, a column or an expression."""
        return getattr(self, name) if name in self._fields else self.varying.get(name, getattr(market, name))

    @property
    def can_fill(self) -> Array:
        return self.present & (self.varying["tradable"] != 0) if "tradable" in self.varying else self.present


class Account(NamedTuple):
    """An account as it stands at a bar's close."""

    target: Array  # [B, A] the fraction of equity last asked for
    ordered: Array  # [B, A] the units that it came to, which are held once the order has filled
    barred: Array  # [B, A] the side, 1 or -1, that a stop has closed and the strategy has not yet given up; or 0
    size: Array  # [B, A] units held
    entry: Array  # [B, A] their average price
    bars_held: Array  # [B, A] since the position that is asked for changed
    cash: Array  # [B, 1]
    equity: Array  # [B, 1]
    peak: Array  # [B, 1] the highest equity so far
    last_return: Array  # [B, 1] the log return over the last bar, net of costs
    mean_return: Array  # [B, 1] its running mean
    mean_square: Array  # [B, 1] and that of its square
    age: Array  # [B, 1] bars since the account was opened
    halted: Array  # [B, 1] bool: by ruin or a limit, and for good
    working: Mapping[str, Array] = {}  # [B, A] what sizing and resting orders remember

    @property
    def unsized(self) -> Array:
        """The target before volatility targeting."""
        return self.working.get(UNSIZED, self.target)

    def remembering(self, values: Mapping[str, Array]) -> "Account":
        """With those of the values that its market keeps in `working`."""
        return self._replace(working={name: values.get(name, x) for name, x in self.working.items()})


# What saved runs and traders' states call the fields of an Account, in order. These never change.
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
    size: Array  # [B, A] units bought, or sold if negative; 0 where nothing traded
    price: Array
    quote: Array  # the price before slippage


Fills = Mapping[str, Fill]  # one bar's, for each of `order_types`
OWN_ORDERS = "market", "limit"  # the types that a strategy's order can have. The others are exits.
MAKER_ORDERS = "limit", "take_profit"


class Costs(NamedTuple):
    """What a bar cost each asset, in money."""

    fee: Array
    slippage: Array
    spread: Array
    interest: Array
    funding: Array


class Ledger(NamedTuple):
    """One account's record over a backtest, whichever engine kept it: [N, A] and [N, 1].

    Row n is what followed the decision at close n: the fills, and the account at the next close. No bar follows the
    last decision, so of the last row only the target counts.
    """

    after: Account
    fills: Fills


def order_types(market: Market) -> list[str]:
    """Those that can fill in this market. Within a bar, an exit comes after the strategy's own order."""
    limit = ["limit"] if market.limit_offset is not None else []
    return ["market", *limit, *(market.exits if market.intrabar else ())]


def no_fills(market: Market, quotes: np.ndarray) -> Fills:
    return {kind: Fill(np.zeros(quotes.shape), quotes.copy(), quotes.copy()) for kind in order_types(market)}


def open_accounts(market: Market, count: int, assets: int = 1) -> Account:
    flat, zero = np.zeros((count, assets)), np.zeros((count, 1))
    cash = zero + market.cash
    needs = {UNSIZED: market.target_volatility, LIMIT: market.limit_offset is not None, BEST: market.trailing_stop}
    working = {name: flat for name, needed in needs.items() if needed}
    working |= {prefix + name: flat + UNREAD for name in EXITS if name in market.expressions for prefix in ("", NEXT)}
    return Account(flat, flat, flat, flat, flat, flat, cash, cash, cash, zero, zero, zero, zero, zero > 0, working)


def account_to_arrays(account: Account, prefix: str) -> dict[str, np.ndarray]:
    *fields, working = account
    named = dict(zip(STORED_NAMES, fields, strict=True)) | {STORED_WORKING + name: x for name, x in working.items()}
    return {prefix + name: values for name, values in named.items()}


def account_from_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> Account:
    inner = prefix + STORED_WORKING
    working = {name.removeprefix(inner): x for name, x in arrays.items() if name.startswith(inner)}
    return Account._make([*(arrays[prefix + name] for name in STORED_NAMES), working])


def rows_of(nest: Nest, rows: Any) -> Nest:
    """The same rows of each array of a bar, an account or a ledger."""
    return optree.tree_map(lambda x: x[rows], nest)


def end_to_end(parts: Sequence[Nest]) -> Nest:
    """Bars, accounts or ledgers, joined along their first axis."""
    return parts[0] if len(parts) == 1 else optree.tree_map(lambda *xs: np.concatenate(xs), *parts)
