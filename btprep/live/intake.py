"""The bars that a trader has had, and so which it can take next: their symbols, their times and their kind."""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pandas as pd

from btprep.data.aligning import NAMELESS, SHORTEST_BAR, Instruments, require_same_starts
from btprep.data.checks import COLUMNS
from btprep.errors import BtprepWarning, DataError
from btprep.layers.base import TIME
from btprep.live.desk import Desk, RefusedBar, desk_for
from btprep.live.roster import Roster, symbols_to_trade
from btprep.market import Market, hours
from btprep.policies import Policy

if TYPE_CHECKING:
    from btprep.training.familiar import Familiar

BARS_TO_JUDGE = 32  # to notice that they are of another size than in training
LONG_GAP_SECONDS, LONG_GAP_BARS = 12 * hours.DAY, 5  # a gap must pass both, so that holidays do not

Given = TypeVar("Given")


class Intake:
    """Shared by a trader and whatever in btprep feeds it. Checks change nothing, so a refused bar leaves no trace."""

    def __init__(self, policy: Policy, market: Market, familiar: "Familiar", asked: Sequence[str] | None) -> None:
        self._policy, self._market, self.familiar, self.asked = policy, market, familiar, asked
        self.desk: Desk | None = None  # until the first bars or a state show which symbols there are
        self.seen = -math.inf  # the last bar's time, in epoch seconds
        self.zoned: bool | None = None
        self.names: tuple[str, ...] = ()  # the last header that `btprep predict` read
        self._starts: dict[int, float] = {}  # of the last bar of each asset, if they share an account
        self._first_bars: dict[pd.Timestamp, np.ndarray] = {}

    @property
    def needs_symbols(self) -> bool:
        """Whether bars must come by symbol."""
        if self.desk:
            return self.desk.roster.traded != (NAMELESS,)
        market, borrows = self._market, any("." in name for name in self._policy.columns)
        return bool(self.asked or market.pair or market.portfolio or market.symbols or borrows)

    def find_desk(self, symbols: Collection[str]) -> Desk:
        """The trader's own, or the one that it would have if its first bars had these symbols."""
        return self.desk or desk_for(self._policy, self._market, symbols_to_trade(self._market, self.asked, symbols))

    def fix_symbols(self, symbols: Collection[str]) -> Roster:
        """For a caller who knows them all before any bar."""
        self.desk = self.find_desk(symbols)
        return self.desk.roster

    def place(self, roster: Roster, by_symbol: Mapping[str, Given | None]) -> dict[int, Given]:
        """By row of the table. As in a backtest, other symbols are passed over only if those to trade were named."""
        placed: dict[int, Given] = {}
        for symbol, given in by_symbol.items():
            if (at := roster.find(symbol)) is not None:
                placed |= {} if given is None else {at: given}
            elif NAMELESS in (symbol, roster.traded[0]):
                form = "without a symbol" if symbol else "as {symbol: bar}"
                raise DataError(f"This trader's first bars came {form}, so all must.")
            elif not (self.asked or self._market.symbols or self._market.pair):
                raise DataError(
                    f"This trader trades {', '.join(roster.traded)}, and has no place for {symbol!r}. Name every "
                    "symbol from the start, with agent.live(symbols=[...]) or --symbols."
                )
        return placed

    def check_series(self, roster: Roster, instruments: Instruments) -> dict[int, pd.DataFrame]:
        """A backtest's checks of many bars at once. Returns those that it reads and that have bars, placed."""
        frames = self.place(roster, {symbol: x for symbol, x in instruments.items() if len(x)})
        if traded := {roster.symbols[at]: x for at, x in frames.items() if at < len(roster.traded)}:
            self.familiar.compare(traded.values(), self._policy.columns_read)
            if self._market.portfolio or self._market.pair:
                try:
                    require_same_starts(traded)
                except DataError as error:
                    warnings.warn(str(error), BtprepWarning, stacklevel=3)
        return frames

    def check_time(self, roster: Roster, time: pd.Timestamp, rows: Collection[int]) -> None:
        """That bars of these rows of the table can come next, at this time."""
        zoned = time.tz is not None
        if self.zoned is None:
            hours.check_zones(self._market.hours, zoned)
        elif zoned != self.zoned:
            raise DataError(
                f"The time {time.isoformat()} has {'a' if zoned else 'no'} zone, unlike the trader's earlier bars. "
                "Write every time the same way."
            )
        if self.has_seen(time):
            last = self.timestamp(self.seen).isoformat()
            problem = "has been seen already" if time.timestamp() == self.seen else f"is before the last, at {last}"
            raise RefusedBar(f"The bar at {time.isoformat()} {problem}. Give each closed bar once, in order.")
        if self._starts:
            self._check_start(roster, time, [at for at in rows if at < len(roster.traded)])

    def has_seen(self, time: pd.Timestamp) -> bool:
        return time.timestamp() <= self.seen and (time.tz is not None) == self.zoned

    def warn_of_oddities(self, time: pd.Timestamp, row: np.ndarray) -> None:
        """A long gap, or another kind of bars than in training. `row` is the first instrument's."""
        if max(LONG_GAP_SECONDS, LONG_GAP_BARS * self.familiar.bar_seconds) < time.timestamp() - self.seen < math.inf:
            warnings.warn(
                f"The bar at {time.isoformat()} comes long after the last, at {self.timestamp(self.seen)}. The "
                "features take it for the very next, and no earlier bar can follow it.",
                BtprepWarning,
                stacklevel=3,
            )
        if len(self._first_bars) < BARS_TO_JUDGE and not np.isnan(row[0]):
            self._first_bars[time if time.tz is None else time.tz_convert("UTC")] = row[: len(COLUMNS)]
            if len(self._first_bars) == BARS_TO_JUDGE:
                frame = pd.DataFrame(list(self._first_bars.values()), list(self._first_bars), COLUMNS)
                self.familiar.compare([frame], {TIME} & {*self._policy.columns_read})

    def note(self, roster: Roster, time: pd.Timestamp, rows: Collection[int]) -> None:
        """That bars of these rows have been taken."""
        self.seen, self.zoned = time.timestamp(), time.tz is not None
        if self._market.portfolio or self._market.pair:
            self._starts |= {at: self.seen for at in rows if at < len(roster.traded)}

    def timestamp(self, seconds: float) -> pd.Timestamp:
        return pd.Timestamp(round(seconds * 1e6), unit="us", tz="UTC" if self.zoned else None)

    def _check_start(self, roster: Roster, time: pd.Timestamp, assets: list[int]) -> None:
        """`require_same_starts`, for one time. It only warns, as a trader with positions should go on answering."""
        last, start = max(self._starts.items(), key=lambda item: item[1])
        early = time.timestamp() - start < SHORTEST_BAR * self.familiar.bar_seconds
        if early and assets and all(self._starts.get(at) != start for at in assets):
            warnings.warn(
                f"A bar of {roster.symbols[assets[0]]} opens during that of {roster.symbols[last]}, so they cannot "
                "share an account. Give bars of one period the same time, in one step.",
                BtprepWarning,
                stacklevel=4,
            )
