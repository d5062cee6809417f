"""A batch of B episodes: where they start, the engine that trades them, when they end, and a fast path for one."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, Protocol

import numpy as np
import optree
import pandas as pd
from gymnasium.error import ResetNeeded

from btprep._runtime.settings import refuse_unknown
from btprep.data.calendar import instants
from btprep.envs.settings import EnvSettings
from btprep.envs.spaces import Actions, EnvTables, Observation, Observer
from btprep.errors import BtprepError, ConfigError, DataError, suggest
from btprep.market import Market, quick
from btprep.market.broker import settle
from btprep.market.episodes import EpisodeStarts, is_over
from btprep.market.orders import order
from btprep.market.panels import MarketData
from btprep.market.rewards import named_reward, rewards
from btprep.market.scalars import ScalarRule, fits_scalars
from btprep.market.state import Account, Array, Bar, open_accounts, rows_of


class Engine(Protocol):
    """Keeps B accounts, each at the close of its own row of the market's data."""

    account: Account

    @property
    def spans(self) -> list[range]:
        """The rows of each panel on which the engine can trade."""

    @property
    def columns(self) -> Sequence[str]:
        """The names of the columns that the engine adds to the observed window."""

    def window(self) -> np.ndarray | None:
        """Return the values of `columns`, [B, P, W, K], or None if there are none."""

    def open(self, which: np.ndarray, rows: np.ndarray) -> None:
        """Reset the accounts where `which` is true, at their `rows`."""

    def trade(self, which: np.ndarray, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Advance the accounts where `which` is true to the next close, and return the rewards, 0 for the others."""

    def close(self) -> None: ...


class Simulator:
    """The engine that runs btprep's own broker on NumPy arrays."""

    columns = ()

    def __init__(self, market: Market, market_data: MarketData, count: int) -> None:
        self._market, self.spans = market, market_data.spans
        # Most terms of trade are the same on every bar, so they are looked up only once.
        columns, self._structure = optree.tree_flatten(market_data.bars)
        self._first = rows_of(columns, np.zeros(count, int))
        self._changing = {n: np.ascontiguousarray(x) for n, x in enumerate(columns) if (x != x[0]).any()}
        self._first_scalars = rows_of(columns, (0, 0))
        self.account = self._fresh = open_accounts(market, count, market_data.assets)

    def window(self) -> None:
        return None

    def open(self, which: np.ndarray, rows: np.ndarray) -> None:
        self._update(which, self._fresh)

    def trade(self, which: np.ndarray, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        market, before = self._market, self.account
        ordered = order(quick, market, before, positions, self._bars_at(rows))
        entry = settle(quick, market, ordered, self._bars_at(rows + which))
        self._update(which, entry.after)
        return np.where(which, rewards(market, before, entry), 0.0)

    def close(self) -> None:
        pass

    def scalar_bar(self, row: int) -> Bar:
        """Return the first asset's bar at this row, as NumPy scalars."""
        fields = list(self._first_scalars)
        for field, column in self._changing.items():
            fields[field] = column[row, 0]
        return self._structure.unflatten(fields)

    def _bars_at(self, rows: np.ndarray) -> Bar:
        fields = list(self._first)
        for field, column in self._changing.items():
            fields[field] = column.take(rows, axis=0)
        return self._structure.unflatten(fields)

    def _update(self, which: np.ndarray, new: Account) -> None:
        if np.count_nonzero(which) < len(which):
            new = optree.tree_map(partial(np.where, which[:, None]), new, self.account)
        self.account = new


class EpisodePlacer:
    """Chooses the rows at which episodes start. `spans` has the rows of each panel that an episode may use."""

    def __init__(self, market: Market, market_data: MarketData, spans: list[range]) -> None:
        self._market_data, self._spans, self._stride = market_data, spans, market.decide_every
        require_bars(market, market_data, spans)
        self.room = EpisodeStarts(market, market_data.times, spans, self._stride).room
        self.choose = EpisodeStarts(market, market_data.times, spans, self._min_episode_bars(market)).choose

    def row_asked_for(self, options: Mapping[str, Any]) -> int:
        """Return the first row of `options["symbol"]`, from `options["start"]` on, at which an episode can start."""
        refuse_unknown(options, ["start", "symbol"], "reset")
        span = self._span_of(options.get("symbol"))
        times, start = self._market_data.times[span.start : span.stop], options.get("start")
        rows = np.arange(span.start + (0 if start is None else times.searchsorted(self._time(start))), span.stop)
        if not len(rows := rows[self.room(rows) >= self._stride]):
            ending = f"end at {times[-1].isoformat()}" if len(times) else "end within the warm-up"
            raise DataError(f"No episode can start with {dict(options)}: the bars {ending}.")
        return int(rows[0])

    def _min_episode_bars(self, market: Market) -> int:
        """Return the bars that must follow a start: a whole episode, unless that rules out most starts."""
        rooms = [self.room(np.arange(span.start, span.stop)) for span in self._spans]
        usual = min(np.median(room[room >= self._stride]) for room in rooms if room.max(initial=0) >= self._stride)
        return int(min(usual, -(-market.episode_bars // self._stride) * self._stride))

    def _span_of(self, symbol: str | None) -> range:
        panels = zip(self._market_data.panels, self._spans, strict=True)
        spans = {name: span for panel, span in panels for name in panel.instruments}
        if symbol is None and len(self._spans) == 1:
            return self._spans[0]
        if symbol not in spans:
            raise ConfigError(f"reset needs a symbol that is traded, not {symbol!r}. {suggest(str(symbol), spans)}")
        return spans[symbol]

    def _time(self, start: Any) -> pd.Timestamp:
        """Parse `start`. A time without a zone is taken to be in the zone of the bars."""
        time = pd.NaT if isinstance(start, int | float | np.number) else pd.to_datetime(start, errors="coerce")
        if not isinstance(time, pd.Timestamp) or (time.tz and not self._market_data.times.tz):
            raise ConfigError(
                f'start is {start!r}, but must be a time like the bars\', such as "{self._market_data.times[0]}".'
            )
        return (time if time.tz else time.tz_localize(self._market_data.times.tz)).ceil(self._market_data.times.unit)


def require_bars(market: Market, market_data: MarketData, spans: list[range]) -> None:
    span, panel = max(zip(spans, market_data.panels, strict=True), key=lambda pair: pair[0].stop - pair[0].start)
    if len(span) <= market.decide_every:
        raise DataError(
            f"An episode needs {len(panel) - span.stop + span.start:,} bars before its first decision and "
            f"{market.decide_every + 1} from there on, but there are only {len(panel):,} in all. "
            "Shorten the window or the longest period, or supply more bars."
        )


class NoEpisode(BtprepError, ResetNeeded):
    """Raised for a step or a render that needs a `reset` first."""


class EpisodeBatch:
    """Resets, steps and observes B episodes at once, for both the single and the vector environments."""

    def __init__(
        self,
        settings: EnvSettings,
        tables: EnvTables,
        make_engine: Callable[[MarketData], Engine],
        max_steps: float = math.inf,
    ) -> None:
        self._max_age = max_steps * settings.market.decide_every
        self._market, self._rendering = settings.market, bool(settings.render_mode)
        warmup = max(settings.warmup, tables.warmup + settings.rows - 1)
        self._market_data = market_data = MarketData(tables.panels, warmup)
        require_bars(self._market, market_data, market_data.spans)
        self.engine = make_engine(market_data)
        self._placer = EpisodePlacer(self._market, market_data, self.engine.spans)
        self._observer = Observer(settings, tables, market_data)
        self.columns = [*tables.columns, *self.engine.columns]
        self.observation_space = self._observer.space(len(self.columns))
        self.actions = Actions(self._market, self._observer.positions)

        count, self._times = len(self.engine.account.equity), instants(market_data.times)
        self._rows, self._ends = np.zeros((2, count), np.int64)  # each episode's current row, and its last possible
        self._symbols = np.full(count, "", object)
        self._trails: list[list[np.ndarray]] = [[] for _ in range(count)]
        self._rngs: Sequence[np.random.Generator] = ()
        self._running = False
        self.over = np.zeros(count, bool)

    def reset(
        self,
        rngs: Sequence[np.random.Generator],
        options: Mapping[str, Any] | None,
        *,
        seeded: bool,
        which: np.ndarray | None = None,
    ) -> None:
        """Restart every episode, or only those where `which` is true."""
        row = self._placer.row_asked_for(options) if options else None
        which = np.ones_like(self.over) if which is None else which
        if not (self._running or which.all()):
            raise NoEpisode("No episode is running, so reset_mask cannot leave any out. Reset them all first.")
        self._rngs, self._running = rngs, False
        if seeded:
            self._rows[which] = 0  # or episodes that go in order would not repeat
        self._start(which, row)
        self.over, self._running = self.over & ~which, True

    def step(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rewards, and which episodes terminated or were truncated. Finished episodes restart instead."""
        if not self._running:
            raise NoEpisode("No episode is running: none has begun, or an error ended it. Call reset() first.")
        self._running, going, stride = False, ~self.over, self._market.decide_every
        reward = self._trade(going, positions)
        for _ in range(stride - 1):
            reward = reward + self._trade(going, positions)
        terminated, truncated = np.zeros((2, len(going)), bool)
        ended = is_over(self._market, self.engine.account)[:, 0] | (self._ends - self._rows < stride)
        if self._max_age < math.inf:
            ended |= self.engine.account.age[:, 0] >= self._max_age
        if np.count_nonzero(ended):  # includes those already over, which have not moved
            terminated = going & self.engine.account.halted[:, 0]
            truncated = going & ended & ~terminated
            reward = reward + self._liquidate(terminated, positions)
            if self.over.any():
                self._start(self.over)
        self.over, self._running = terminated | truncated, True
        return reward, terminated, truncated

    def observe(self) -> Observation:
        return self._observer(self._rows, self.engine.account, self.engine.window())

    def info(self) -> dict[str, np.ndarray]:
        account = self.engine.account
        return {
            "time": self._times[self._rows],
            "symbol": self._symbols.copy(),
            "equity": account.equity[:, 0].copy(),
            "target": account.target.copy(),
            "size": account.size.copy(),
        }

    def render(self) -> list[np.ndarray] | None:
        if not self._rendering:
            return None
        if not self._rngs:
            raise NoEpisode("There is no episode to draw yet. Call reset() first.")
        from btprep.envs.rendering import draw  # Matplotlib loads only for those who ask for it

        return [
            draw(self._market_data, row, np.array(trail)) for row, trail in zip(self._rows, self._trails, strict=True)
        ]

    def close(self) -> None:
        self._running = False
        self.engine.close()

    def _start(self, which: np.ndarray, row: int | None = None) -> None:
        for env in np.flatnonzero(which).tolist():
            self._rows[env] = self._placer.choose(self._rngs[env], env, self._rows[env]) if row is None else row
            self._symbols[env] = ", ".join(self._market_data.locate(self._rows[env])[0].instruments)
            self._trails[env].clear()
        self._ends[which] = self._rows[which] + self._placer.room(self._rows[which])
        self.engine.open(which, self._rows)
        self._record_for_render(which)

    def _trade(self, which: np.ndarray, positions: np.ndarray) -> np.ndarray:
        reward = self.engine.trade(which, self._rows, positions)
        self._rows += which
        self._record_for_render(which)
        return reward

    def _liquidate(self, halted: np.ndarray, positions: np.ndarray) -> np.ndarray | float:
        """Run halted accounts on until they are flat, and return the rewards of those bars, for the last step."""
        until = self._rows.copy()
        for env in np.flatnonzero(halted & self.engine.account.size.any(axis=1)).tolist():
            until[env] += self._bars_until_flat(env)
        return sum((self._trade(self._rows < until, positions) for _ in range((until - self._rows).max())), 0.0)

    def _bars_until_flat(self, env: int) -> int:
        """Count the bars until each held asset can be sold. An asset with no bar left in the episode is ignored."""
        account, row = self.engine.account, self._rows[env]
        left = self._market.episode_bars + self._market.decide_every - int(account.age[env, 0])
        bars = self._market_data.at(np.arange(row + 1, min(row + left, self._ends[env]) + 1))
        ahead = bars.can_fill[:, account.size[env] != 0]
        return int(ahead.argmax(axis=0).max()) + 1 if len(ahead) else 0

    def _record_for_render(self, which: np.ndarray) -> None:
        if self._rendering:
            for env in np.flatnonzero(which):
                self._trails[env].append(np.r_[self.engine.account.equity[env], self.engine.account.size[env]])


class SingleEpisode(EpisodeBatch):
    """A batch of one that takes the steps within an episode on NumPy scalars, by the same rules.

    The batch's arrays go stale meanwhile, and are brought up to date before its own `reset` or `step`.
    """

    def __init__(self, settings: EnvSettings, tables: EnvTables, make_engine: Callable[[MarketData], Engine]) -> None:
        super().__init__(settings, tables, make_engine)
        market = self._market
        on_scalars = fits_scalars(market) and not (callable(market.reward) or self._rendering)
        self._simulator = self.engine if isinstance(self.engine, Simulator) and on_scalars else None
        self._next_account = ScalarRule(_next_account, market)
        self._scalar_state: tuple[int, Account, Bar] | None = None

    def step_within_episode(self, action: Any) -> tuple[Observation, float, bool, bool, dict] | None:
        """Step as `gym.Env.step` does. Return None, with no change, if `step` is needed, as at an episode's end."""
        if not (self._simulator and self._running):
            return None
        market, bar_at = self._market, self._simulator.scalar_bar
        if not (state := self._scalar_state):
            state = int(self._rows[0]), rows_of(self.engine.account, (0, 0)), bar_at(self._rows[0])
        row, account, bar = state
        if self._ends[0] - row < 2 * market.decide_every:
            return None
        position, reward = self.actions.position(action), 0.0
        for _ in range(market.decide_every):
            before, last, bar = account, bar, bar_at(row := row + 1)
            account = self._next_account(before, position, last, bar)
            reward += float(named_reward(market, before, account))
        if is_over(market, account):
            return None
        self._scalar_state = row, account, bar
        info = {"time": self._times[row], "symbol": self._symbols[0], "equity": account.equity}
        info["target"], info["size"] = np.array([account.target]), np.array([account.size])
        return self._observer.of_scalars(row, account, bar), reward, False, False, info

    def reset(self, *arguments: Any, **options: Any) -> None:
        self._sync_arrays()
        super().reset(*arguments, **options)

    def step(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self._sync_arrays()
        return super().step(positions)

    def _sync_arrays(self) -> None:
        if self._scalar_state:
            (self._rows[0], account, _), self._scalar_state = self._scalar_state, None
            self.engine.account = optree.tree_map(np.atleast_2d, account)


def _next_account(xp: ModuleType, market: Market, account: Account, position: Array, last: Bar, bar: Bar) -> Account:
    return settle(xp, market, order(xp, market, account, position, last), bar).after
