"""One instrument's orders as a plain loop over Python numbers, written from the manual and sharing no code."""

import math
from itertools import pairwise


def sign(x):
    return (x > 0) - (x < 0)


def plain_backtest(bars, positions, *, fee, maker_fee, slippage, limit_offset=None, **shares):
    """The equity at each close, and the (row, size, price) of each fill. Exits are columns of `bars`, or numbers."""
    cash, size, entry, target, wanted, barred, best, own = 1000.0, 0.0, 0.0, 0.0, 0.0, 0, None, {}
    rows, equities, fills = list(bars.itertuples()), [1000.0], []

    def trade(units, price, rate):
        nonlocal cash
        cash -= units * price + abs(units) * price * rate
        fills.append((n, units, price))

    def slip(units, price, high, low):
        return min(price * (1 + slippage), high) if units > 0 else max(price * (1 - slippage), low)

    def first_exit(start, high, low):
        """(price, is a stop), for what is held."""
        side = sign(size)
        peak = entry if best is None else max(entry, best, key=lambda x: side * x)
        bases = {"stop_loss": entry, "trailing_stop": peak}
        stops = [base * (1 - side * own[name]) for name, base in bases.items() if name in own]
        take = entry * (1 + side * own["take_profit"]) if "take_profit" in own else None
        good, bad = (high, low) if side > 0 else (low, high)
        if not size:
            return None
        if take is not None and side * start > side * take:
            return start, False
        if stops and side * bad <= side * (stop := max(stops, key=lambda x: side * x)):
            return (start if side * start < side * stop else stop), True
        return (take, False) if take is not None and side * good > side * take else None

    for n, (last, bar) in enumerate(pairwise(rows), 1):
        asked = positions[n - 1]
        barred = barred if sign(asked) == barred else 0
        asked = 0 if barred else asked
        if asked != target or (limit_offset is not None and wanted != size):
            target, wanted = asked, asked * equities[-1] / last.close

        change, price, start, high, low = wanted - size, None, bar.open, bar.high, bar.low
        if change and limit_offset is None:
            price, rate = slip(change, start, high, low), fee
        elif change:
            side, rate = sign(change), maker_fee
            limit, rival = last.close * (1 - side * limit_offset), first_exit(start, high, low)
            if side * start < side * limit:
                price = start
            elif side * (low if side > 0 else high) < side * limit:
                same_way = rival and sign(rival[0] - start) != side
                beaten = rival and (abs(rival[0] - start) <= abs(limit - start) if same_way else rival[1])
                if not beaten:
                    price = start = limit
                    high, low = (max(limit, bar.close), low) if side > 0 else (high, min(limit, bar.close))
        if price is not None:
            trade(change, price, rate)
            if size * wanted <= 0:
                entry, best = price, None
                own = {name: getattr(last, x) if isinstance(x, str) else x for name, x in shares.items()}
            elif abs(wanted) > abs(size):
                entry = (entry * size + price * change) / wanted
            size = wanted

        if found := first_exit(start, high, low):
            price, is_stop = found
            trade(-size, slip(-size, price, high, low) if is_stop else price, fee if is_stop else maker_fee)
            barred, wanted, size = sign(size), 0.0 if wanted * size > 0 else wanted, 0.0
        best = max(bar.close, bar.close if best is None else best, key=lambda x: math.copysign(x, size))
        equities.append(cash + size * bar.close)
    return equities, fills
