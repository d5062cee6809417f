"""The built-in costs, and `charge`, which computes everything that an account pays on a bar."""

from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType

from btprep.market.exits import slipped
from btprep.market.parts import Cost
from btprep.market.settings import Market
from btprep.market.state import (
    HOLDING,
    MAKER_ORDERS,
    Account,
    Array,
    Bar,
    Charges,
    Fill,
    Fills,
    added,
    count_assets,
    total,
)

DAYS_IN_A_YEAR = 365


class Commission(Cost):
    """A fraction of each fill's value, and a fee for each unit."""

    name = "fee"

    def on_fill(self, xp: ModuleType, fill: Fill, bar: Bar) -> Array:
        fee = bar.value(abs(fill.size), fill.price) * bar.fee
        return fee + abs(fill.size) * bar.unit_fee * bar.fx if bar.has("unit_fee") else fee


class Slippage(Cost):
    """The difference between a fill's price and its quote."""

    def on_fill(self, xp: ModuleType, fill: Fill, bar: Bar) -> Array:
        return bar.value(fill.size, fill.price - fill.quote)


class Spread(Cost):
    """Half of the bid-ask spread, on each fill."""

    def on_fill(self, xp: ModuleType, fill: Fill, bar: Bar) -> Array:
        return bar.value(abs(fill.size), bar.spread) / 2


class ShortInterest(Cost):
    """Interest on the entry value of a short position. Futures pay none."""

    name = "interest"

    def on_hold(self, xp: ModuleType, account: Account, bar: Bar) -> Array:
        short = _unless_futures(xp, xp.maximum(-account.size, 0.0), bar)
        return bar.value(short, account.entry) * bar.interest * bar.days / DAYS_IN_A_YEAR


class MarginInterest(Cost):
    """Interest on borrowed cash, which is divided among the longs by value. Each part pays its asset's rate."""

    name = "interest"

    def on_hold(self, xp: ModuleType, account: Account, bar: Bar) -> Array:
        longs = _unless_futures(xp, _carried_value(xp.maximum(account.size, 0.0), bar), bar)
        borrowed, bought = xp.maximum(-_free_cash(xp, account, bar), 0.0), total(xp, longs)
        rate = bar.margin_rate if bar.has("margin_rate") else bar.interest
        return borrowed * longs / xp.where(bought > 0, bought, xp.ones_like(bought)) * rate * _years(bar)


class CashInterest(Cost):
    """Interest that cash earns, as a negative cost. It is divided equally among the assets."""

    def on_hold(self, xp: ModuleType, account: Account, bar: Bar) -> Array:
        earned = xp.maximum(_free_cash(xp, account, bar), 0.0) * risk_free_return(xp, bar)
        return xp.zeros_like(account.size) - earned / count_assets(account.size)


class Funding(Cost):
    """A fraction of a position's value at the open, which a long pays and a short receives."""

    def on_hold(self, xp: ModuleType, account: Account, bar: Bar) -> Array:
        return bar.value(account.size, bar.open) * bar.funding


class Roll(Cost):
    """The cost of rolling to a new contract: the other `costs` of a fill, paid once to close and once to reopen."""

    def __init__(self, costs: Sequence[Cost]) -> None:
        self._costs = costs

    def on_hold(self, xp: ModuleType, account: Account, bar: Bar) -> Array:
        size = xp.where(bar.rolled, account.size, xp.zeros_like(account.size))
        old = bar._replace(open=bar.open / bar.ratio, high=bar.high / bar.ratio, low=bar.low / bar.ratio)
        fills = [(slipped(xp, units, prices.open, prices), prices) for units, prices in ((-size, old), (size, bar))]
        return added([xp.zeros_like(size), *(x for each in fills for x in _on_fill(xp, self._costs, *each).values())])


# Each built-in cost is charged only if the bar has one of the terms beside it.
BUILT_IN_COSTS = (
    (Commission(), ("fee", "maker_fee", "unit_fee")),
    (Slippage(), ("slippage",)),
    (Spread(), ("spread",)),
    (ShortInterest(), ("interest",)),
    (MarginInterest(), ("interest", "margin_rate")),
    (Funding(), ("funding",)),
    (CashInterest(), ("cash_rate",)),
)


def active_costs(market: Market, bar: Bar) -> list[Cost]:
    """List the costs that are charged on this bar."""
    costs = [*(cost for cost, terms in BUILT_IN_COSTS if bar.has(*terms)), *market.costs]
    return [*costs, Roll(costs)] if bar.has("rolled") else costs


def charge(
    xp: ModuleType, market: Market, before: Account, fills: Fills, bar: Bar, costs: Sequence[Cost] | None = None
) -> Charges:
    """Compute the costs of a bar's fills and of the holdings carried into it. `costs` defaults to the market's."""
    costs = active_costs(market, bar) if costs is None else costs
    maker = bar.plus(fee=bar.maker_fee) if bar.has("maker_fee") else bar
    charges = {kind: _on_fill(xp, costs, fill, maker if kind in MAKER_ORDERS else bar) for kind, fill in fills.items()}
    held = [(cost.name, x) for cost in costs if (x := cost.on_hold(xp, before, bar)) is not None]
    return charges | {HOLDING: sum_by_name((name, xp.zeros_like(before.size) + x) for name, x in held)}


def amounts(charges: Charges) -> Iterator[Array]:
    """Yield every amount that was charged, for each asset."""
    return (amount for by_name in charges.values() for amount in by_name.values())


def sum_by_name(paid: Iterable[tuple[str, Array]]) -> dict[str, Array]:
    """Add up the amounts of the costs that have the same name."""
    sums: dict[str, Array] = {}
    for name, amount in paid:
        sums[name] = sums[name] + amount if name in sums else amount
    return sums


def risk_free_return(xp: ModuleType, bar: Bar) -> Array:
    """Return what cash earns from the account's last bar to this one, as a fraction: [B, 1]."""
    rates = xp.where(bar.present, bar.cash_rate * _years(bar), xp.zeros_like(bar.close))
    given = xp.where(bar.present, xp.ones_like(rates), xp.zeros_like(rates))
    return total(xp, rates) / xp.maximum(total(xp, given), 1.0)


def _on_fill(xp: ModuleType, costs: Sequence[Cost], fill: Fill, bar: Bar) -> dict[str, Array]:
    paid = [(cost, x) for cost in costs if (x := cost.on_fill(xp, fill, bar)) is not None]
    return sum_by_name((cost.name, x if _is_built_in(cost) else _where_traded(xp, fill, x)) for cost, x in paid)


def _where_traded(xp: ModuleType, fill: Fill, amount: Array) -> Array:
    """Zero the amount where nothing traded, since a user's cost may be a flat amount."""
    nothing = xp.zeros_like(fill.size)
    return xp.where(fill.size != 0, nothing + amount, nothing)


def _is_built_in(cost: Cost) -> bool:
    return type(cost).__module__ == __name__


def _free_cash(xp: ModuleType, account: Account, bar: Bar) -> Array:
    """Return the account's real cash, of which futures tie up none. It is negative if cash is borrowed."""
    if not bar.has("futures"):
        return account.cash
    value = _carried_value(account.size, bar)
    return account.cash + total(xp, value - _unless_futures(xp, value, bar))


def _carried_value(units: Array, bar: Bar) -> Array:
    return bar.value(units, bar.last_close * bar.ratio)


def _unless_futures(xp: ModuleType, x: Array, bar: Bar) -> Array:
    return xp.where(bar.futures != 0, xp.zeros_like(x), x) if bar.has("futures") else x


def _years(bar: Bar) -> Array:
    return bar.elapsed / DAYS_IN_A_YEAR
