"""Backtests a journal's bars, to show where the account that was traded diverged from the backtest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from btprep.data.adjusting import rescaled
from btprep.data.instruments import as_instruments, by_symbol, is_lone, of_symbol
from btprep.data.names import PRICES
from btprep.errors import BtprepError, RunError, counted
from btprep.evaluation import Result
from btprep.evaluation.backtest import Backtester
from btprep.evaluation.record import targets_of
from btprep.live.inputs import frames_of
from btprep.live.journal import DIGITS, Entry, read_journal
from btprep.live.step import identities
from btprep.market import Market
from btprep.market.state import Accounts
from btprep.strategies.strategy import StrategyProtocol

# By how much a figure must differ to count, as a fraction of equity: more than rounding and a fill's usual slippage.
TOLERANCES = {"position": 0.02, "target": 0.001, "return": 0.001}
SHOWN = 10
_WORDS = {
    "position": "the position{of} was {account:+.2f} of equity, and the backtest's {backtest:+.2f}",
    "target": "the target{of} was {account:+.3g}, and the backtest's {backtest:+.3g}",
    "return": "the account{of} made {account:+.2%} on the bar, and the backtest {backtest:+.2%}",
    "undecided": "the bar{of} was taken in with no decision",
}

Figures = dict[str, pd.DataFrame]  # by the figure's name: a row for each time, and a column for each symbol


class Divergence(NamedTuple):
    """A run of bars on which the account differed from the backtest, and what differed on the first of them."""

    time: str
    bars: int
    symbol: str
    what: str  # a key of `_WORDS`
    account: float | None
    backtest: float

    def __str__(self) -> str:
        words = _WORDS[self.what].format(of=of_symbol(self.symbol), **self._asdict())
        return f"{self.time}, for {counted(self.bars, 'bar')}: {words}"


@dataclass(frozen=True)
class Replay:
    """The result of `replay_journal`. Each return is the mean over the accounts."""

    times: pd.DatetimeIndex
    real: bool
    account_return: float
    backtest_return: float
    divergences: list[Divergence]

    def summary(self) -> dict[str, Any]:
        """Return the result in JSON's types."""
        span = {"start": self.times[0].isoformat(), "end": self.times[-1].isoformat(), "bars": len(self.times)}
        returns = {"account_return": self.account_return, "backtest_return": self.backtest_return}
        return span | {"real": self.real} | returns | {"divergences": [each._asdict() for each in self.divergences]}

    def __str__(self) -> str:
        heading = (
            f"Over {counted(len(self.times), 'bar')}, from {self.times[0].isoformat()} to {self.times[-1].isoformat()}"
            f", the {'real' if self.real else 'paper'} account made {self.account_return:+.2%}, and a backtest "
            f"{self.backtest_return:+.2%}."
        )
        if not self.divergences:
            return f"{heading}\nThey never diverged."
        more = [f"and {len(self.divergences) - SHOWN:,} more, which --json lists"] if self.divergences[SHOWN:] else []
        lines = (f"\n  {each}" for each in [*self.divergences[:SHOWN], *more])
        return f"{heading}\nThey diverged {counted(len(self.divergences), 'time')}:{''.join(lines)}"


def replay_journal(strategy: StrategyProtocol, market: Market, path: Path) -> Replay:
    """Set this agent's lines of the journal beside a backtest that starts flat at its first decision."""
    names = {digest[:DIGITS] for digest in identities(strategy, market)}
    own = [entry for entry in read_journal(path) if entry["agent"] in names]
    try:
        entries = _at_the_latest_prices(own)
        first = next((entry for entry in entries if entry.get("target")), None)
        if not first:
            raise RunError(f"{path} has no decision of this agent's. Give the run that kept it, as it was then.")
        frames = frames_of(_bars_by_time(own, entries, strategy.warmup))
        bars = as_instruments({symbol: _with_raw_close(x) for symbol, x in frames.items()})
        symbols = tuple(dict.fromkeys(symbol for entry in entries for symbol in entry.get("held", ())))
        cash = max(*first["equity"].values(), np.finfo(float).eps)
        accounts = Accounts(market, symbols).symbols
        tables = {name: _table(entries, name) for name in ("target", "held", "equity")}
    except BtprepError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RunError(f"The journal in {path} is damaged: {error!r}. Mend it, or use an earlier copy.") from error
    history = {symbol: x[x.index < first["time"]] for symbol, x in bars.items()}
    traded = {symbol: x[x.index >= first["time"]] for symbol, x in bars.items()}
    chosen = {} if market.pair or is_lone(bars) else {"symbols": symbols}
    backtester = Backtester(strategy, market.model_copy(update={"cash": cash, **chosen}))
    found: Any = backtester(traded, history, "simulator")
    results = {held: found if market.one_account else by_symbol(found).get(held[0]) for held in accounts}
    compared = [_compare(held, x, market.legs, **tables) for held, x in results.items() if x]
    ours, theirs = np.mean([[_growth(x["equity"]) for x in pair] for pair in compared], axis=0).tolist()
    divergences = sorted(each for pair in compared for each in _divergences(*pair))
    times = max((account["equity"].index for account, _ in compared), key=len)
    return Replay(times, any(entry.get("real") for entry in entries), ours, theirs, divergences)


def _compare(
    symbols: Sequence[str], result: Result, legs: int, target: pd.DataFrame, held: pd.DataFrame, equity: pd.DataFrame
) -> tuple[Figures, Figures]:
    """Return one account's figures by the journal, and by the backtest."""
    times, owners, holder = result.frame.index, list(symbols[::legs]), symbols[0]
    closes, equity = result.traded_closes.set_axis(symbols, axis=1).ffill(), equity.reindex(times, columns=[holder])
    # The backtest shows what a point of each price is worth only while it holds some.
    points = result.exposures.mul(result.frame["equity"], axis=0).set_axis(symbols, axis=1) / closes
    points = (points / result.units.set_axis(symbols, axis=1)).ffill().bfill().fillna(1)
    account = {
        "position": (held.reindex(times, columns=symbols) * closes * points).div(equity[holder], axis=0),
        "target": target.reindex(times, columns=owners).apply(_flat_until_added, decided=times.isin(target.index)),
        "equity": equity,
    }
    backtest = {
        "position": result.exposures.set_axis(symbols, axis=1),
        "target": targets_of(result).set_axis(owners, axis=1),
        "equity": result.frame[["equity"]].set_axis([holder], axis=1),
    }
    for figures in (account, backtest):
        figures["return"] = figures["equity"] / figures["equity"].shift() - 1
    return account, backtest


def _divergences(account: Figures, backtest: Figures) -> Iterator[Divergence]:
    faults = {"undecided": account["target"].isna()}
    faults |= {what: (account[what] - backtest[what]).abs() > most for what, most in TOLERANCES.items()}
    apart = np.logical_or.reduce([x.any(axis=1) for x in faults.values()])
    for start, end in np.flatnonzero(np.diff(np.r_[False, apart, False])).reshape(-1, 2).tolist():
        what, row = next((what, x.iloc[start]) for what, x in faults.items() if x.iloc[start].any())
        symbol = row.idxmax()
        ours, theirs = (float(x.get(what, x["target"])[symbol].iloc[start]) for x in (account, backtest))
        yield Divergence(row.name.isoformat(), end - start, symbol, what, None if np.isnan(ours) else ours, theirs)


def _at_the_latest_prices(entries: list[Entry]) -> list[Entry]:
    """Return the entries that have bars, with any before a split converted to the prices and units after it."""
    ratios: dict[str, np.ndarray] = {}  # of each symbol's traded prices, and of those that the features saw
    converted = []
    for entry in reversed(entries):
        for symbol, traded in entry.get("restated", {}).items():
            ratios[symbol] = ratios.get(symbol, np.ones(2)) * [traded, entry.get("rebased", {}).get(symbol, traded)]
        for symbol, (traded, seen) in ratios.items():
            for bars in [entry.get("bars", {}), *entry.get("added", {}).values()]:
                if bar := bars.get(symbol):
                    bar["raw_close"] = bar.get("raw_close", bar["close"]) * traded
                    bar |= rescaled(bar, seen)
            if symbol in entry.get("held", ()):
                entry["held"][symbol] /= traded
        converted += [entry] if "bars" in entry else []
    return converted[::-1]


def _bars_by_time(entries: list[Entry], with_bars: list[Entry], warmup: int) -> dict[pd.Timestamp, dict]:
    """Gather each time's bars. An added symbol lists a warm-up earlier, and a removed one is delisted."""
    found = {entry["time"]: entry["bars"] for entry in with_bars}
    for entry in entries:
        added = list(entry.get("added", {}).items())
        for time, bars in added[max(len(added) - warmup, 0) :]:
            found[pd.Timestamp(time)] = bars | found.get(pd.Timestamp(time), {})
        if symbol := entry.get("removed"):
            earlier = [bars[symbol] for time, bars in sorted(found.items()) if time <= entry["time"] and symbol in bars]
            following = min((time for time in found if time > entry["time"]), default=None)
            if earlier and following and symbol not in found[following]:
                flat = dict.fromkeys(PRICES, earlier[-1]["close"]) | {"volume": 0.0, "delisting_return": 0.0}
                found[following][symbol] = earlier[-1] | flat
    return found


def _with_raw_close(bars: pd.DataFrame) -> pd.DataFrame:
    """Fill in `raw_close`, so that the bars are not adjusted again. A journal's prices are on one scale already."""
    return bars.assign(raw_close=bars.get("raw_close", bars["close"]).fillna(bars["close"]))


def _flat_until_added(targets: pd.Series, decided: np.ndarray) -> pd.Series:
    return targets.mask(decided & targets.ffill().isna(), 0.0)


def _table(entries: list[Entry], name: str) -> pd.DataFrame:
    rows = {entry["time"]: entry[name] for entry in entries if name in entry}
    return pd.DataFrame(list(rows.values()), list(rows), dtype=float)


def _growth(equity: pd.DataFrame) -> float:
    known = equity.dropna().to_numpy()
    return float(known[-1, 0] / known[0, 0] - 1) if len(known) else 0.0
