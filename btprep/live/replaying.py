"""A journal's bars through a backtest, to show where the account that was traded diverged from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from btprep.data.instruments import as_instruments, by_symbol, is_lone, of_symbol
from btprep.data.names import PRICES
from btprep.errors import BtprepError, RunError, counted
from btprep.evaluation import Result
from btprep.evaluation.backtest import Backtester
from btprep.live.inputs import frames_of
from btprep.live.journal import DIGITS, Entry, read_journal
from btprep.live.step import identity
from btprep.market import Market
from btprep.market.accounts import Accounts
from btprep.strategies.strategy import Strategy

# By how much a figure must differ to count, as a share of equity: more than rounding and a fill's usual slippage.
TOLERANCES = {"position": 0.02, "target": 0.001, "return": 0.001}
SHOWN = 10
_WORDS = {
    "position": "the position{of} was {account:+.2f} of equity, and the backtest's {backtest:+.2f}",
    "target": "the target{of} was {account:+.3g}, and the backtest's {backtest:+.3g}",
    "return": "the account{of} made {account:+.2%} on the bar, and the backtest {backtest:+.2%}",
    "undecided": "the bar{of} was taken in with no decision",
}

Figures = dict[str, pd.DataFrame]  # each with a row for each time, and a column for each symbol that it is of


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
    """What `replay_journal` found. A return is the mean of the accounts'."""

    times: pd.DatetimeIndex
    real: bool
    account_return: float
    backtest_return: float
    divergences: list[Divergence]

    def summary(self) -> dict[str, Any]:
        """Ready for JSON."""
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


def replay_journal(strategy: Strategy, market: Market, path: Path) -> Replay:
    """Set this agent's lines of the journal beside a backtest that starts flat at its first decision."""
    agent = identity(strategy, market)[:DIGITS]
    own = [entry for entry in read_journal(path) if entry["agent"] == agent]
    try:
        entries = _at_the_latest_prices(own)
        first = next((entry for entry in entries if entry.get("target")), None)
        if not first:
            raise RunError(f"{path} has no decision of this agent's. Give the run that kept it, as it was then.")
        bars = as_instruments(frames_of({entry["time"]: entry["bars"] for entry in entries}))
        cash = max(*first["equity"].values(), np.finfo(float).eps)
        accounts = Accounts(market, list(first["held"])).symbols
        tables = {name: _table(entries, name) for name in ("target", "held", "equity")}
    except BtprepError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RunError(f"The journal in {path} is damaged: {error!r}. Mend it, or use an earlier copy.") from error
    history, traded = (
        {symbol: x[(x.index >= first["time"]) == later] for symbol, x in bars.items()} for later in (0, 1)
    )
    chosen = {} if market.pair or is_lone(bars) else {"symbols": tuple(first["held"])}
    backtester = Backtester(strategy, market.model_copy(update={"cash": cash, **chosen}))
    found: Any = backtester(traded, history, "simulator")
    results = {symbols: found if market.one_account else by_symbol(found).get(symbols[0]) for symbols in accounts}
    compared = [_compare(symbols, x, market.legs, **tables) for symbols, x in results.items() if x]
    ours, theirs = np.mean([[_growth(x["equity"]) for x in pair] for pair in compared], axis=0).tolist()
    divergences = sorted(each for pair in compared for each in _divergences(*pair))
    times = max((account["equity"].index for account, _ in compared), key=len)
    return Replay(times, any(entry.get("real") for entry in entries), ours, theirs, divergences)


def _compare(
    symbols: Sequence[str],
    result: Result,
    legs: int,
    target: pd.DataFrame,
    held: pd.DataFrame,
    equity: pd.DataFrame,
) -> tuple[Figures, Figures]:
    """One account's figures by the journal, and by the backtest."""
    times, owners, holder = result.frame.index, list(symbols[::legs]), symbols[0]
    closes, equity = result.closes.set_axis(symbols, axis=1).fillna(0), equity.reindex(times, columns=[holder])
    account = {
        "position": (held.reindex(times, columns=symbols) * closes).div(equity[holder], axis=0),
        "target": target.reindex(times, columns=owners),
        "equity": equity,
    }
    backtest = {
        "position": result.exposures.set_axis(symbols, axis=1),
        "target": result.frame.filter(regex="^target").set_axis(owners, axis=1),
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
        ours, theirs = (float(x.get(what, x["target"])[row.idxmax()].iloc[start]) for x in (account, backtest))
        yield Divergence(
            row.name.isoformat(), end - start, row.idxmax(), what, None if np.isnan(ours) else ours, theirs
        )


def _at_the_latest_prices(entries: list[Entry]) -> list[Entry]:
    """The entries that have bars, with those before a split converted to the prices and the units after it."""
    ratios: dict[str, float] = {}
    converted = []
    for entry in reversed(entries):
        if "restated" in entry:
            ratios = {symbol: x * ratios.get(symbol, 1) for symbol, x in entry["restated"].items()}
            continue
        for symbol, ratio in ratios.items():
            if bar := entry["bars"].get(symbol):
                bar |= {name: bar[name] * ratio for name in PRICES} | {"volume": bar["volume"] / ratio}
            if symbol in entry.get("held", ()):
                entry["held"][symbol] /= ratio
        converted.append(entry)
    return converted[::-1]


def _table(entries: list[Entry], name: str) -> pd.DataFrame:
    rows = {entry["time"]: entry[name] for entry in entries if name in entry}
    return pd.DataFrame(list(rows.values()), list(rows), dtype=float)


def _growth(equity: pd.DataFrame) -> float:
    known = equity.dropna().to_numpy()
    return float(known[-1, 0] / known[0, 0] - 1) if len(known) else 0.0
