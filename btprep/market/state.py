"""What the market's rules work on: a bar, an account, and the fills and costs that lead from one account to the next.

Everything is float64. What belongs to an asset is [B, A], and what belongs to a whole account is [B, 1]. What only some
markets need is kept in dicts, which are empty in the others and then cost a compiled loop nothing.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import optree

from btprep.market.settings import EXITS, Market
from btprep.market.terms import TERMS

Array = Any
Nest = Any  # arrays in tuples and dicts

EQUITY_FLOOR = 1e-3  # of the starting cash

# The keys of `Account.working`, which saved files hold. Each exit that is an expression has two more: its own name for
# the fraction in force, and that name after NEXT for the one that a position opened on the next bar will have.
UNSIZED = "unsized"  # the target before volatility targeting, the user's sizers and the caps
POSITION = "position"  # the one that the strategy last chose
LIMIT = "limit"  # the price of the order, or 0 for a market order
BEST = "best"  # the best close since the position opened, or 0 before the first
NEXT = "next_"
PRICE_KEYS = LIMIT, BEST  # which a split rescales
UNREAD = 1e9  # a fraction that no price reaches, until the expression has been read
# For the volatility of a whole portfolio: each asset's weight before the common factor, and the running sums [B, 1].
RISKED = "risked"
RISK_SUMS = "risk_squares", "risk_weights", "risk_years", "risk_confidence"

# What a bar's attribute is where `Bar.varying` lacks it. Beside the market's terms, these are worked out from the bars.
USUAL = {name: np.float64(value) for name, (_, value) in TERMS.items() if value is not None} | {
    "days": np.float64(0),  # calendar days since the asset's last bar
    "elapsed": np.float64(0),  # and since the account's
    "ratio": np.float64(1),  # restates earlier prices for a split, a dividend or a roll between the last bar and this
    "scale": np.float64(1),  # the traded price over the adjusted one
    "recovery": np.float64(1),  # the fraction of its last close that a delisted asset is sold for
    "sizing": np.float64(1),  # the target volatility over the asset's own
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
        if name in USUAL:
            return USUAL[name]
        raise AttributeError(f"The bar has no {name!r}. A cost or a sizer lists what else it reads in its `terms`.")

    def has(self, *names: str) -> bool:
        """Whether the bar carries any of these entries, which is known when a graph is traced."""
        return not self.varying.keys().isdisjoint(names)

    def plus(self, **entries: Array) -> "Bar":
        """Return a copy with more entries."""
        return self._replace(varying={**self.varying, **entries})

    def without(self, name: str) -> "Bar":
        """Return a copy in which this term has no effect."""
        return self._replace(varying={key: x for key, x in self.varying.items() if key != name})

    def for_valuing(self) -> "Bar":
        """Return just what it takes to value a holding at the close, which is quicker to copy."""
        kept = {name: x for name, x in self.varying.items() if name == "point_value"}
        return Bar(None, None, None, self.close, None, None, None, kept)

    def setting(self, market: Market, name: str) -> Array:
        """Return an exit's fraction or the limit offset on this bar, whether it is a number or an expression."""
        return self.varying.get(name, getattr(market, name))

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
    ordered: Array  # [B, A] the units that it came to, which are held once the order has filled
    barred: Array  # [B, A] the side, 1 or -1, that a stop has closed and the strategy has not yet given up; or 0
    size: Array  # [B, A] units held
    entry: Array  # [B, A] their average price
    bars_held: Array  # [B, A] since the position that is asked for changed
    cash: Array  # [B, 1] equity less the value of what is held, futures included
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
        """The target before volatility targeting, the user's sizers and the caps."""
        return self.working.get(UNSIZED, self.target)

    def remembering(self, values: Mapping[str, Array]) -> "Account":
        """Return a copy with these entries of `working` updated. Keys that the market does not use are ignored."""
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


Fills = Mapping[str, Fill]  # one bar's, by the type of order
OWN_ORDERS = "market", "limit"  # the types that a strategy's order can have
FORCED_ORDERS = "liquidation", "delisting"
ORDER_TYPES = *OWN_ORDERS, *EXITS, *FORCED_ORDERS  # as they follow each other within a bar
MAKER_ORDERS = "limit", "take_profit"

# What one bar cost each asset, in money: by the type of order whose fill paid, or HOLDING, and then by the cost's name.
Charges = Mapping[str, Mapping[str, Array]]
HOLDING = "holding"


class Ledger(NamedTuple):
    """What a bar did to some accounts, or one account's record over a backtest: [N, A] and [N, 1].

    In a record, row n is what followed the decision at close n: the fills, and the account at the next close. No bar
    follows the last decision, so of the last row only the target counts.
    """

    after: Account
    fills: Fills
    charges: Charges
    turnover: Array  # [B, 1] the value traded, in money
    position: Array = ()  # [B, P] what the strategy had asked for, which a backtest adds


def rests_orders(market: Market) -> bool:
    """Whether any order rests in the market during a bar."""
    return market.limit_offset is not None or bool(market.intrabar and market.exits)


def open_accounts(market: Market, count: int, assets: int = 1) -> Account:
    flat, zero = np.zeros((count, assets)), np.zeros((count, 1))
    cash = zero + market.cash
    refits = market.allocation_in_force == "scaled" and not market.fixed_universe
    resizes = market.target_volatility or market.sizing or market.max_weight or market.max_leverage
    needs = {UNSIZED: refits or resizes, POSITION: refits, LIMIT: market.limit_offset is not None}
    working = {name: flat for name, needed in (needs | {BEST: market.trailing_stop}).items() if needed}
    working |= {prefix + name: flat + UNREAD for name in EXITS if name in market.expressions for prefix in ("", NEXT)}
    if market.portfolio and market.target_volatility and market.volatility_of == "account":
        working |= {RISKED: flat} | dict.fromkeys(RISK_SUMS, zero)
    return Account(flat, flat, flat, flat, flat, flat, cash, cash, cash, zero, zero, zero, zero, zero > 0, working)


def added(terms: Iterable[Array]) -> Array:
    """Add up some arrays, without the 0 that `sum` starts from."""
    return reduce(operator.add, terms)


def total(xp: ModuleType, per_asset: Array) -> Array:
    """Add up over an account's assets: [..., A] -> [..., 1]."""
    return xp.sum(per_asset, axis=-1, keepdims=True)


def floored(xp: ModuleType, market: Market, equity: Array) -> Array:
    """Return the equity to take ratios against, which stays positive when a gap wipes the account out."""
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
    """The same rows of each array of a bar, an account or a ledger."""
    return optree.tree_map(lambda x: x[rows], nest)


def end_to_end(parts: Sequence[Nest]) -> Nest:
    """Bars, accounts or ledgers, joined along their first axis."""
    return parts[0] if len(parts) == 1 else optree.tree_map(lambda *xs: np.concatenate(xs), *parts)
