"""A trader's state with the function that steps it. Every change makes a new one, so a failure leaves no trace."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import optree
import pandas as pd

from btprep.data.adjusting import as_traded, rescaled, shows_split
from btprep.data.calendar import epoch_seconds
from btprep.data.instruments import all_times
from btprep.data.names import PRICES
from btprep.live.doubts import CLOSE, JUMPED, confirms_jump, is_jump
from btprep.live.events import rebase
from btprep.live.levels import positions
from btprep.live.model import CHUNK, LiveInputs, LiveOutputs, RefusedBar, StepFunction
from btprep.live.saving import HeldBack
from btprep.live.state import Doubts, FeatureState, LiveAccount, LiveState, after_split, rewind_state
from btprep.live.symbols import Frames, SymbolLayout, tables_of
from btprep.market.state import Nest


class Stepped(NamedTuple):
    """The result of a step on one time's bars."""

    stepper: "Stepper"
    outputs: LiveOutputs
    confirmed: dict[int, np.ndarray]  # bars that the previous step doubted, and that this one has confirmed


@dataclass(frozen=True)
class Stepper:
    """A packed `LiveState`, its step function, and the last step's inputs if that doubted a bar."""

    step: StepFunction
    layout: SymbolLayout
    packed: np.ndarray
    held_back: HeldBack | None = None

    @cached_property
    def state(self) -> LiveState:
        return self.step.states.unpack(self.packed)

    @cached_property
    def account(self) -> tuple[LiveAccount, Doubts]:
        return self.step.states.account(self.packed)

    @property
    def live(self) -> LiveAccount:
        return self.account[0]

    @cached_property
    def positions(self) -> dict[str, np.ndarray]:
        """The units `held`, those `wanted` and the `order`, read straight from the packed state for speed."""
        places = self.step.states.places
        return positions(np, places.live, places.doubts, self.packed.take)

    @property
    def scales(self) -> np.ndarray:
        """Each instrument's last traded price over the one that the features had, or 1: [I]."""
        return np.nan_to_num(self.state.adjustments.traded / self.state.features.latest[:, CLOSE], nan=1.0)

    def shown(self, values: Any) -> Any:
        """Leave the removed symbols out of `{symbol: value}`, once nothing of them is held or ordered."""
        if not (self.layout.removed and isinstance(values, dict)):
            return values
        live = self.live
        gone = (live.removed & (live.account.size == 0) & (live.orders.latest == 0)).ravel().tolist()
        return {symbol: x for (symbol, x), left in zip(values.items(), gone, strict=True) if not left}

    def with_account(self, change: Callable[[LiveAccount], LiveAccount]) -> Self:
        return self._with(live=change(self.state.live))

    def warm_up(self, frames: Frames) -> Self:
        """Take in these bars with no decisions."""
        times, packed = all_times(frames.values()), self.packed
        for chunk in (times[start : start + CHUNK] for start in range(0, len(times), CHUNK)):
            seconds, tables = epoch_seconds(chunk), tables_of(self.layout, frames, chunk)
            packed, taken = self.step.warm_up(packed, seconds, tables)
            if taken < len(chunk):
                before = replace(self, packed=packed)._confirm(True).packed
                given = LiveInputs(before, seconds[taken], tables[taken], False, self.layout.no_report)
                raise self._refusal(chunk[taken], given)
        return replace(self, packed=packed, held_back=None)

    def decide(
        self, time: pd.Timestamp, table: np.ndarray, in_hours: bool, report: np.ndarray, confirm: bool | Collection[str]
    ) -> Stepped:
        """Take in one time's bars, and decide."""
        before, confirmed = self._take_confirmed(table)
        packed = before._confirm(confirm).packed if confirm else before.packed
        given = LiveInputs(packed, time.timestamp(), table, in_hours, report)
        if not (out := self.step(given)).sound:
            raise self._refusal(time, given)
        held_back = HeldBack(before.packed, table, report) if out.doubted.any() else None
        return Stepped(replace(self, packed=out.state, held_back=held_back), out, confirmed)

    def rewind(self) -> Self:
        """Go back to before the last step, if that doubted a bar."""
        if not self.held_back:
            return self
        before = rewind_state(self.step.states.unpack(self.held_back.before), self.state)
        return replace(self, packed=self.step.states.pack(before), held_back=None)

    def restate(self, ratios: np.ndarray, frames: Frames) -> Self:
        """Convert the account to prices that are `ratios` [I] times the old, and start the features again."""
        fresh = self.step.states.unpack(self.step.states.initial)
        state = after_split(self.state, ratios[self.layout.accounts])
        state = state._replace(features=fresh.features, adjustments=fresh.adjustments)
        return replace(self, packed=self.step.states.pack(state)).warm_up(frames)

    def prepare_for(self, frames: Frames, last_times: Mapping[int, float], restatements: Mapping[int, float]) -> Self:
        """Prepare for more bars of a download, given the time of each instrument's last bar that was taken.

        The next bar of an instrument whose history the feed has restated carries the account over by that ratio.
        """
        adjustments, pending = self.state.adjustments, self.state.adjustments.pending.copy()
        for at, time in last_times.items():
            adjustments = rebase(adjustments, at, frames[at], time)
        for at, ratio in restatements.items():
            pending[at] *= ratio
        return self._with(adjustments=adjustments._replace(pending=pending))

    def revise_doubted(self, frames: Frames) -> Self:
        """Note the values with which the last step's doubted bars have come again."""
        if not (held := self.held_back):
            return self
        table, fields = held.table.copy(), self.layout.fields
        for at in set(np.flatnonzero(self.state.doubts.reason).tolist()) & set(frames):
            if len(again := frames[at][epoch_seconds(frames[at].index) == self.state.features.time]):
                row = as_traded(again).reindex(columns=fields).to_numpy()[0]
                table[at] = np.where(np.isnan(row), table[at], row)
                table[at, [fields.index("raw_close"), fields.index("adj_close")]] = np.nan  # of another download
        return replace(self, held_back=held._replace(table=table))

    def add_symbol(self, fresh: "Stepper", symbol: str, frames: Frames) -> "Stepper":
        """Move to a `fresh` stepper that trades this symbol too, whose features are warmed up on the `frames`."""
        old, layout, state = self.layout, fresh.layout, self.state
        at = layout.traded.index(symbol)
        # An instrument that the features go on reading keeps its scale, so its history must be put on that.
        kept = {n: row for n, name in enumerate(layout.symbols) if (row := old.find(name)) is not None}
        kept = {n: row for n, row in kept.items() if n != at or n in layout.referenced}
        closes = {n: state.features.latest[row, CLOSE] for n, row in kept.items()}
        frames = {n: _scaled_to_close(x, closes[n]) if n in closes else x for n, x in frames.items()}
        blank, warm = fresh.state, (fresh.warm_up(frames) if frames else fresh).state

        def by_instrument(mine: np.ndarray, new: np.ndarray) -> np.ndarray:
            """Take the rows of the instruments that are `kept` from `mine`, and the others from `new`."""
            new = new.copy()
            new[list(kept)] = mine[list(kept.values())]
            return new

        def by_asset(mine: np.ndarray, new: np.ndarray, axes: int = 1) -> np.ndarray:
            """Take the symbol's own values from `new`, where the first `axes` count the assets."""
            merged = _padded_to(mine, new).reshape(len(layout.traded), *new.shape[axes:]).copy()
            merged[at] = new.reshape(merged.shape)[at]
            return merged.reshape(new.shape)

        def of_account(name: str) -> Nest:
            parts = getattr(state.live, name), getattr(warm.live, name)
            return optree.tree_map(lambda mine, new: by_asset(mine, new, axes=2), *parts)

        live = optree.tree_map(_padded_to, state.live, blank.live)
        live = live._replace(**{name: of_account(name) for name in ("close", "memory", "removed")})
        doubts = optree.tree_map(by_instrument, state.doubts._replace(units=()), blank.doubts._replace(units=()))
        latest = by_instrument(state.features.latest, warm.features.latest)
        rows, layers, windows = optree.tree_map(by_asset, state.features[2:], warm.features[2:])
        return fresh._with(
            live=live,
            doubts=doubts._replace(units=_padded_to(state.doubts.units, blank.doubts.units)),
            adjustments=optree.tree_map(by_instrument, state.adjustments, warm.adjustments),
            features=FeatureState(state.features.time, latest, rows, layers, windows),
            strategy=optree.tree_map(_padded_to, state.strategy, blank.strategy),
        )

    def remove_symbol(self, symbol: str) -> Self:
        """Delist a symbol, and forget any doubt about its last bar."""
        layout, (live, doubts, *_) = self.layout, self.state
        at = layout.traded.index(symbol)
        asset, row = layout.accounts == at, np.arange(len(layout.symbols)) == at
        doubts = doubts._replace(reason=np.where(row, 0, doubts.reason), units=np.where(asset, np.nan, doubts.units))
        after = self._with(live=live._replace(removed=live.removed | asset), doubts=doubts)
        return replace(after, layout=layout.for_trader(False, [*layout.removed, symbol]), held_back=None)

    def _with(self, **parts: Nest) -> Self:
        return replace(self, packed=self.step.states.pack(self.state._replace(**parts)))

    def _confirm(self, symbols: bool | Collection[str]) -> Self:
        """Mark the next bars of these symbols, or of all, as believed."""
        layout = self.layout
        names = [symbols] if isinstance(symbols, str) else layout.symbols if isinstance(symbols, bool) else symbols
        confirmed = np.isin(range(len(layout.symbols)), [at for at in map(layout.find, names) if at is not None])
        return self._with(doubts=self.state.doubts._replace(confirmed=confirmed))

    def _take_confirmed(self, following: np.ndarray) -> tuple[Self, dict[int, np.ndarray]]:
        """Let the features have the last step's doubted bars after all, if they were mended or are now borne out.

        Return those bars too. The account has been through that time without them, and stays as it is.
        """
        if not (held := self.held_back):
            return self, {}
        _, doubts, adjustments, features, _ = self.state
        last, closes = features.latest[:, CLOSE] / adjustments.factor, held.table[:, CLOSE]
        mended = ~is_jump(held.table[:, : len(PRICES)], last[:, None]).any(axis=1) & ~np.isnan(closes)
        was_a_split = shows_split(last, closes, following[:, self.layout.fields.index("split")])  # named a bar late
        borne_out = confirms_jump(last, closes, following[:, CLOSE]) & ~was_a_split
        believed = (doubts.reason == JUMPED) & (mended | borne_out)
        if not believed.any():
            return self, {}
        table = np.where(((doubts.reason == 0) | believed)[:, None], held.table, np.nan)
        before = replace(self, packed=held.before)._confirm(True).packed
        if not (out := self.step(LiveInputs(before, features.time, table, False, self.layout.no_report))).sound:
            return self, {}
        after = self.step.states.unpack(out.state)
        adjustments = optree.tree_map(lambda new, old: np.where(believed, new, old), after.adjustments, adjustments)
        # A fall that bears the last one out is believed too, however much further it goes.
        next_closes = following[:, CLOSE] * adjustments.factor
        doubts = doubts._replace(close=np.where(believed & ~mended, next_closes, doubts.close))
        confirmed = {at: table[at] for at in np.flatnonzero(believed).tolist()}
        return self._with(doubts=doubts, adjustments=adjustments, features=after.features), confirmed

    def _refusal(self, time: pd.Timestamp, given: LiveInputs) -> RefusedBar:
        return RefusedBar(f"The bar at {time.isoformat()} is refused. {self.step.fault(given)}")


def _padded_to(mine: np.ndarray, larger: np.ndarray) -> np.ndarray:
    """Return a copy of the larger array whose first entries are those of the smaller."""
    grown = np.array(larger)
    grown[tuple(map(slice, mine.shape))] = mine
    return grown


def _scaled_to_close(bars: pd.DataFrame, close: float) -> pd.DataFrame:
    """Scale adjusted bars so that their last close is this one, if it is known."""
    factor = np.nan_to_num(close / bars["close"].iloc[-1], nan=1.0)
    return bars.assign(raw_close=bars.get("raw_close", bars["close"]), **rescaled(bars, factor))
