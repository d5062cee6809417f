"""Walking forward: fit on each fold's past, and trade its test period with accounts that run through every refit."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from btprep._runtime.interrupts import uninterrupted
from btprep._runtime.progress import count_jobs
from btprep.data.folds import Fold, Span
from btprep.data.instruments import Instruments, as_given, by_symbol, count_bars
from btprep.data.schema import fraction_covered
from btprep.errors import DataError, warn
from btprep.evaluation import Result
from btprep.evaluation.backtest import Each
from btprep.evaluation.look_ahead import BarChecks
from btprep.layers import Features
from btprep.learning.agent_state import AgentState
from btprep.learning.preparation import schema_of
from btprep.market.panels import Panel
from btprep.market.state import Ledger, concatenate_rows, rows_of
from btprep.simulation.cache import FeatureCache
from btprep.strategies.strategy import RolloutState


class AccountRows(NamedTuple):
    """The rows that one account trades, over all the folds."""

    cache: FeatureCache
    panel: Panel
    rows: range


class AccountProgress(NamedTuple):
    """One account's state, ledgers and number of rows traded so far."""

    state: RolloutState | None = None
    ledgers: tuple[Ledger, ...] = ()
    rows: int = 0


class Walk:
    """A walk-forward in progress. A fold happens whole or not at all, so an interrupted walk can resume."""

    def __init__(self, agent: AgentState, bars: Instruments, folds: Sequence[Fold]) -> None:
        self._agent, self._bars, self._folds = agent, bars, list(folds)
        self._known = agent.spec.policy.learnt_from  # the bars that it had learnt from before the walk
        self._places: dict[str, AccountRows] = {}
        self._accounts: dict[str, AccountProgress] = {}
        self._fits: list[dict[str, Any]] = []

    def is_of(self, bars: Instruments, folds: Sequence[Fold]) -> bool:
        """Tell whether this walk has the same bars and folds, so that a new call can resume it."""
        same = list(bars) == list(self._bars) and all(x.equals(self._bars[symbol]) for symbol, x in bars.items())
        return same and list(folds) == self._folds

    def run(self, steps: int | None, progress: bool) -> Each[Result]:
        """Take the agent through the folds that remain, and return the result of them all."""
        done, total = len(self._fits), len(self._folds)
        with count_jobs("fits", done, total, shown=progress) as advance:
            for number in range(done, total):
                fit = self._fit(number, steps)
                accounts = self._trade(number)
                with uninterrupted():
                    self._accounts, self._fits = accounts, [*self._fits, fit]
                advance(f", traded to {self._folds[number].test.last:%Y-%m-%d}")
        if flat := sum(fit.get("flat", False) for fit in self._fits):
            warn(
                f"{flat} of the {total} fits stayed flat, as their held-out profit could be luck or had faded. See "
                "result.fits. To trade them anyway, use Direct(stay_flat=False)."
            )
        self._agent.adopt(schema_of(self._agent.spec.market, self._folds[-1].train.cut(self._bars)), None)
        return self._results(self._places)

    def so_far(self) -> Each[Result] | None:
        """Return the result of the folds that were finished before it was stopped, if any were."""
        return self._results(self._places_up_to(len(self._fits))) if self._accounts else None

    def _fit(self, number: int, steps: int | None) -> dict[str, Any]:
        """Fit the agent on one fold, and return its row of `Result.fits`."""
        agent, fold = self._agent, self._folds[number]
        began, before = time.perf_counter(), agent.steps
        bars, cache = fold.train.cut(self._bars), None
        if self._places and fold.train.first == self._folds[0].train.first and agent.spec.policy._needs_learner:
            cache = next(iter(self._places.values())).cache.until(fold.train.last, agent.strategy.warmup)
        try:
            agent.fit(bars, steps, fold=number, cache=cache)
        except DataError as error:
            raise DataError(f"The fit for {fold.test.first.isoformat()} onwards failed. {error}") from error
        row = {"start": fold.train.first, "end": fold.train.last, "bars": count_bars(bars)}
        row["trades_from"] = fold.test.first
        if found := agent.held_out:
            row |= {"sharpe": found.sharpe, "t": found.t, "gross_t": found.gross_t, "flat": found.flat}
        return row | {"steps": agent.steps - before, "seconds": time.perf_counter() - began}

    def _trade(self, number: int) -> dict[str, AccountProgress]:
        """Return each account as it stands at the end of this fold, once the present weights have traded it."""
        strategy, later = self._agent.strategy, self._folds[number + 1 :]
        # A `Features` cache does not depend on trainable weights, so it is reused. A forecaster's cache does.
        if not self._places or not all(isinstance(each.features, Features) for each in strategy.inputs.values()):
            self._places = self._places_up_to(len(self._folds))
        accounts = {}
        for key, (cache, panel, rows) in self._places.items():
            accounts[key] = account = self._accounts.get(key, AccountProgress())
            due = panel.times[-len(rows) :].searchsorted(later[0].test.first) if later else len(rows)
            if own := rows[account.rows : due + -due % strategy.stride]:
                state, ledger = self._agent.backtester.engines.resume(cache, own, account.state)
                accounts[key] = AccountProgress(state, (*account.ledgers, ledger), account.rows + len(own))
        return accounts

    def _places_up_to(self, folds: int) -> dict[str, AccountRows]:
        """Return each account's rows over the test periods of the first `folds` folds."""
        whole = Span(self._folds[0].test.first, self._folds[folds - 1].test.last)
        history = {symbol: x[x.index < whole.first] for symbol, x in self._bars.items()}
        return by_symbol(self._agent.backtester.for_each_account(whole.cut(self._bars), history, AccountRows))

    def _results(self, places: dict[str, AccountRows]) -> Each[Result]:
        return as_given({key: self._result(place, self._accounts[key]) for key, place in places.items()})

    def _result(self, place: AccountRows, account: AccountProgress) -> Result:
        backtester, panel = self._agent.backtester, place.panel
        result = backtester.result_from(panel, rows_of(concatenate_rows(account.ledgers), slice(len(place.rows))))
        # Only earlier training can overlap, since no fit of the walk saw the bars that it traded.
        seen = fraction_covered(self._known, result.closes.where(result.opens.notna()))
        result = result._with(trained_on=seen, fits=pd.DataFrame(self._fits).rename_axis("fit"))
        return BarChecks(backtester.market, panel, backtester.strategy.columns_read).attach(result)
