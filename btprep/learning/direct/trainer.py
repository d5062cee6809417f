"""`Direct`'s rounds: a regression if one fits the policy, and then any rounds of the gradient until none is better.

Each round ends by testing every member on its own block, and the policy takes the weights of the best round.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd
import tensorflow as tf

from btprep._runtime.internals import layers_in
from btprep._runtime.interrupts import uninterrupted
from btprep._runtime.randomness import Purpose, keras_seeded, rng_for
from btprep._runtime.settings import require_memory
from btprep.data.instruments import Instruments, fingerprint
from btprep.data.schema import fraction_covered
from btprep.errors import TrainingError, warn
from btprep.learning.algorithm import value_at
from btprep.learning.direct.algorithm import Direct, bonus_for_strength
from btprep.learning.direct.blocks import Blocks, Shapes
from btprep.learning.direct.held_out import Figures, HeldOut, figures_of, table_of
from btprep.learning.direct.members import SLOPE, Members, Rates, TrainingBatch
from btprep.learning.direct.outcomes import ForwardReturns
from btprep.learning.direct.regression import solve
from btprep.learning.direct.search import Checkpoint, Search
from btprep.learning.preparation import FLOAT, AgentSpec, panels_to_train_on, training_cache
from btprep.learning.trainer import Arrays, Callback, Curve, FitJob, Progress, Trainer, prefixed, under
from btprep.strategies.parts import copy_of_design
from btprep.strategies.policies import Policy
from btprep.strategies.policies.acting import PolicyStrategy
from btprep.strategies.policies.heads import FIRST_BAND
from btprep.strategies.policies.scores import LINEAR_PATH
from btprep.strategies.policies.terms import SparseCell
from btprep.timers import timer

UPDATES = 25  # in a round
FREE_UPDATES = 50  # Ramp costs up from 0 over these, or the policy goes flat before it finds the signal.
SMOOTHING = 0.02  # the least weight of an update in the moving average of weights
MEAN_MAY_LOSE = 0.1  # of one member's score on the training bars, which that member fits more closely
LEAST_GAIN = 0.05  # in standard errors. A round that improves the held-out score by less does not renew the patience.
NETWORK_GAIN = 1.0  # in standard errors. A network that adds less to the linear path's held-out score is left out.
FORECAST_WEIGHT = 8.0  # the default of `Direct.forecast_weight`, for the Sharpe ratio
CONVICTION = 50.0  # the weight of `bonus_for_strength`, for one position
FLOATS_IN_A_BAR = 24  # that a sequence holds for each asset, beside its features
SEARCH = "search."


class DirectTrainer(Trainer):
    """Runs `Direct` for an agent, and keeps the learning curve. A round happens whole or not at all."""

    def __init__(self, spec: AgentSpec) -> None:
        assert isinstance(spec.algorithm, Direct)
        self._spec, self._policy, self._market, self._algorithm = spec, spec.policy, spec.market, spec.algorithm
        self._trainable = [weight.trainable for weight in self._policy.weights]
        self.members = Members(self._policy, self._market, self._algorithm)
        self.search: Search | None = None
        self.curve: Curve = []
        self._shapes: Shapes | None = None  # of the last job
        self._learnt_from = self._policy.learnt_from  # before this trainer's first run
        self._has_run = False

    @property
    def held_out(self) -> HeldOut | None:
        return self.search and replace(self._held_out_of(self.search), flat=bool(self._policy.head.flat.numpy()))

    def renewed(self) -> Trainer:
        if self._trainable == [weight.trainable for weight in self._policy.weights]:
            return self
        successor = DirectTrainer(self._spec)  # its search starts again
        successor.curve = self.curve
        return successor

    def prepare(self, job: FitJob) -> FitJob:
        policy, market, algorithm = self._policy, self._market, self._algorithm
        strategy = PolicyStrategy(policy, market)
        cache = job.cache or training_cache(strategy, market, job.bars, panels_to_train_on(self._spec, job.bars))
        blocks = Blocks(algorithm, strategy, market, cache, fingerprint(job.bars), self._shapes if job.fold else None)
        floats = FLOATS_IN_A_BAR + sum(len(x.features.channel_names) for x in strategy.inputs.values())
        require_memory(
            FLOAT * blocks.batch_size * blocks.unroll * cache.data.assets * (floats + algorithm.members),
            f"An update on {blocks.batch_size:,} sequences of {blocks.unroll:,} steps",
            "Lower batch_size, or leave it out.",
        )
        self._shapes = blocks.shapes
        if not self._has_run:  # a run adds its bars to `learnt_from`, even if its first round is interrupted
            self._learnt_from = policy.learnt_from
        return job._replace(cache=cache, work=blocks)

    def rounds(self, job: FitJob, steps: int | None) -> range:
        """Return the steps at which rounds would start if it never stopped by itself."""
        size = job.work.batch_size * job.work.unroll
        limit = 2**62 if steps is None else steps - steps % size
        first_time = steps and self._search_of(job.work) is None
        return range(self.steps, self.steps + max(limit, size if first_time else 0), size * UPDATES)

    def run(self, job: FitJob, steps: int | None, callbacks: Sequence[Callback]) -> None:
        if not (rounds := self.rounds(job, steps)):
            return
        search, self._has_run = self._search_of(job.work), True
        if search is None or search.stale < self._algorithm.patience:
            with self._sizing_undone_on_error():
                self._run_rounds(job, rounds, callbacks)
        if self.held_out and self.held_out.flat and job.fold is None:
            advice = (
                "To trade anyway, call agent.trade_anyway(), or train with Direct(stay_flat=False), which in a config "
                "is stay_flat = false under [algorithm]."
            )
            warn(f"{self.held_out} {advice}")

    def state(self) -> Arrays:
        return prefixed(SEARCH, self.search.to_arrays() if self.search else {}) | super().state()

    def restore(self, arrays: Arrays) -> None:
        self.search = Search.from_arrays(saved) if (saved := under(SEARCH, arrays)) else None
        super().restore(arrays)

    @contextmanager
    def _sizing_undone_on_error(self) -> Iterator[None]:
        """Restore the head if no round ends. A new search sets its sizing at once, since the members' tests use it."""
        search, head, values = self.search, self._policy.head, self._policy.head.get_weights()
        try:
            yield
        finally:
            if self.search is search:
                head.set_weights(values)

    def _run_rounds(self, job: FitJob, rounds: range, callbacks: Sequence[Callback]) -> None:
        blocks, patience = job.work, self._algorithm.patience

        def end_round(search: Search, figures: Figures, taken: int, terms: dict[str, float], began: float) -> None:
            row = {"steps": self.steps + taken, **terms, "held_out_sharpe": figures.sharpe, "held_out_t": figures.t}
            self._commit(search, row | {"steps_per_second": taken / (time.perf_counter() - began)})
            goal = min(rounds.stop, self.steps + (patience - search.stale) * rounds.step)
            for callback in callbacks:
                callback(Progress(self.steps, goal, self.curve[-1]))

        began, size = time.perf_counter(), rounds.step // UPDATES
        with timer("regression"):
            sized = self._algorithm._is_symmetric(self._market) and not self._market.target_volatility
            returns = ForwardReturns(self._market, blocks, sized=sized) if self._policy.head.sized else None
        search = self._search_of(blocks) or self._new_search(job.bars, blocks, returns)
        if search is not self.search and self._linear_part:  # the regression counts as one update's steps
            end_round(search, search.kept.figures, size, {}, began)
        while search.stale < patience and self.steps < rounds.stop:
            began = time.perf_counter()
            count = min(UPDATES - search.updates % UPDATES, (rounds.stop - self.steps) // size)
            search, terms = self._learn(search, blocks, returns, count)
            found = self._checkpoint(search, blocks)
            search = _after_round(search, found, least_gain=LEAST_GAIN * self._standard_error(blocks))
            end_round(search, found.figures, count * size, terms, began)

    @property
    def _linear_part(self) -> tuple[SparseCell, str] | None:
        """The cell whose weights a regression gives, if there is one, with the name of the stream that feeds it."""
        policy = self._policy
        (cell, *others), name = policy.trunks[0].core.cells, next(iter(policy.streams))
        if linear := policy.all_streams().get(LINEAR_PATH):
            cell, name = linear.cell, LINEAR_PATH
        elif others or policy.cross_asset or policy.settings.embed or type(policy).join is not Policy.join:
            return None
        free = all(x.trainable for x in (*cell.weights, policy.head.bias, policy.head.log_band))
        return (cell, name) if isinstance(cell, SparseCell) and free else None

    def _standard_error(self, blocks: Blocks) -> float:
        """Return the standard error of the held-out score, or 0 for the user's objective, whose scale is unknown."""
        return 0.0 if callable(self._algorithm.objective) else blocks.decisions**-0.5

    def _conviction(self, blocks: Blocks) -> float:
        """Return the weight of `bonus_for_strength`, which is 0 for the unsized heads of 0.2.0's runs.

        It is scaled to one position's edge, since many faint ones add up to a large mean.
        """
        positions = blocks.cache.data.assets // self._market.legs
        return CONVICTION / positions**1.5 if self._policy.head.sized and self._algorithm._seeks_sharpe else 0.0

    def _search_of(self, blocks: Blocks) -> Search | None:
        """Return the search so far, if it is on these bars."""
        return self.search if self.search and self.search.fingerprint == blocks.fingerprint else None

    def _new_search(self, bars: Instruments, blocks: Blocks, returns: ForwardReturns | None) -> Search:
        """Begin on new bars, from weights that know none of their blocks."""
        start, count = self.search.start if self.search else self._first_weights(bars), self._algorithm.members
        untested, head, current = Checkpoint.untested(start), self._policy.head, np.ones(count, bool)
        members = self.members.starting_from([start] * count)
        search = Search(blocks.fingerprint, start, members, 0, untested, untested, 0, current, {}, untested)
        head.gain.assign(blocks.gain)
        if returns is None:
            return search
        head.usual_risk.assign(returns.sizing.usual_risk)
        head.risk_power.assign(returns.sizing.risk_power)
        return self._regressed(search, *self._linear_part, blocks, returns) if self._linear_part else search

    def _first_weights(self, bars: Instruments) -> np.ndarray:
        """Return the policy's own weights, or new ones if it has learnt from the bars that are to be held out."""
        policy = self._policy
        knows_the_bars = any(fraction_covered(self._learnt_from, frame[["close"]]) for frame in bars.values())
        if not knows_the_bars or (self._linear_part and not policy.from_bars.smoothed):
            return self.members.policy_weights()
        with keras_seeded(self._spec.seed):
            pairs = list(zip(policy.weights, copy_of_design(policy, built=True).weights, strict=True))
        frozen = any(layer.weights and not layer.trainable for layer in layers_in(policy))
        warn(
            "The policy has already learnt from some of these bars, so no block of them would be held out. Direct "
            f"starts it again from new weights{', but its frozen ones may still raise the figures' * frozen}. To build "
            "on what it has learnt, use other bars."
        )
        return np.concatenate([new.numpy().ravel() for old, new in pairs if old.trainable]).astype(np.float32)

    def _regressed(
        self, search: Search, cell: SparseCell, stream: str, blocks: Blocks, returns: ForwardReturns
    ) -> Search:
        """Return the search with every member, and the policy, at its regression's weights."""
        policy, algorithm, terms, stride = self._policy, self._algorithm, cell.terms, blocks.cache.stride
        with timer("regression"):
            found = solve(terms, returns.outcomes(stream), -(-blocks.edges // stride), -(-blocks.gap // stride))
        network = policy.trunks[0].score

        def as_flat(weights: np.ndarray, band: float = found.band, *, alone: bool = True) -> np.ndarray:
            constant, of_cell = terms.for_cell(np.bincount(found.chosen, weights, terms.count))
            variables = [*cell.weights, policy.head.bias, policy.head.log_band]
            values = [*of_cell, np.array(constant), np.log(band)]
            silenced = network.weights if network and alone else []
            values += [np.zeros(x.shape) for x in silenced]
            return self.members.with_values(search.start, variables + silenced, values)

        of_members = list(map(as_flat, found.of_members))
        score, figures = self._backtest(of_members, blocks, found.current)
        regressed = Checkpoint(as_flat(found.weights), score, figures._replace(expected_t=found.expected_t))
        order = np.argsort(-np.abs(found.importance), kind="stable")[: np.count_nonzero(found.importance)]
        features = {terms.name(found.chosen[at]): float(found.importance[at]) for at in order}
        search = search._replace(kept=regressed, current=found.current, features=features)
        if network is None:
            stale = 0 if algorithm._refines(self._market, sees_account=policy.sees_account) else algorithm.patience
            return search._replace(members=self.members.starting_from(of_members), best=regressed, stale=stale)
        # The regression's score has the same spread however little it found. Beside a network it must be a forecast.
        trust = min(found.slope / SLOPE, 1)
        starts = [as_flat(trust * x, max(trust * found.band, FIRST_BAND), alone=False) for x in found.of_members]
        to_beat = regressed._replace(score=score + NETWORK_GAIN * self._standard_error(blocks))
        return search._replace(members=self.members.starting_from(starts), linear=to_beat)

    @timer("learn")
    def _learn(
        self, search: Search, blocks: Blocks, returns: ForwardReturns | None, count: int
    ) -> tuple[Search, dict[str, float]]:
        """Return the search after `count` more updates, and the means of their terms."""
        algorithm, members, reports = self._algorithm, search.members, []
        size, offset = blocks.batch_size * blocks.unroll, rng_for(self._spec.seed, Purpose.LEARNING).random()
        only_refines = search.features and not self._policy.from_bars.smoothed
        forecast_weight = algorithm.forecast_weight
        forecast_weight = FORECAST_WEIGHT * algorithm._seeks_sharpe if forecast_weight is None else forecast_weight
        for update in range(search.updates, search.updates + count):
            step = self.steps + (update - search.updates) * size
            rates = {
                "learning_rate": value_at(algorithm.learning_rate, step),
                "cell_penalty": algorithm.sparsity / blocks.decisions**0.5,
                "kernel_penalty": algorithm.sparsity * min(size / blocks.decisions, 1) ** 0.5,
                "cost_fraction": 1 if only_refines else min(update / FREE_UPDATES, 1),
                "smoothing": max(4 / (4 + update), SMOOTHING),
                "risk": blocks.risk,
                "conviction": self._conviction(blocks),
                "forecast_weight": forecast_weight,
            }
            given = Rates(**{name: np.float32(x) for name, x in rates.items()})
            sequences, rows, counted = blocks.batch(update, offset, search.current)
            seed = rng_for(self._spec.seed, Purpose.LEARNING, update).integers(2**31, dtype=np.int32)
            batch = TrainingBatch(sequences, returns.returns_at(rows) if returns else np.zeros(0, np.float32), seed)
            members, terms = self.members.update(members, batch, counted, given)
            reports.append(terms)
        means = {name: float(np.mean([x[name] for x in reports])) for name in reports[0]}
        if not all(np.isfinite(x).all() for x in [*means.values(), *(member.smoothed for member in members)]):
            raise TrainingError(
                f"The loss or the weights stopped being finite after {self.steps:,} steps. The agent is as it was "
                "before that round. Lower the learning rate, and check that the features stay near unit scale."
            )
        return search._replace(members=members, updates=search.updates + count), means

    def _checkpoint(self, search: Search, blocks: Blocks) -> Checkpoint:
        """Return the members' held-out figures, with the weights that stand for them all.

        Those are their mean, which for a linear policy is their ensemble. But deep members can drift so far apart that
        their mean is no good, and then the one nearest to it stands in.
        """
        members = np.stack([member.smoothed for member in search.members])
        mean = members.mean(axis=0)
        score, figures = self._backtest(members, blocks, search.current)
        found = Checkpoint(mean, score, figures._replace(expected_t=search.linear.figures.expected_t))
        if score > max(search.best.score, search.linear.score):
            central = members[np.linalg.norm(members - mean, axis=1).argmin()]
            of_mean, _ = self._backtest([mean] * len(members), blocks, search.current)
            of_central, _ = self._backtest([central] * len(members), blocks, search.current)
            if of_mean < of_central - MEAN_MAY_LOSE * abs(of_central):
                return found._replace(weights=central)
        return found

    @timer("test")
    def _backtest(
        self, members: Sequence[np.ndarray] | np.ndarray, blocks: Blocks, current: np.ndarray
    ) -> tuple[float, Figures]:
        """Trade each block with the weights given for it, and return the score and figures of the `current` ones."""
        jobs = [(x, test) for x, own in zip(members, blocks.tests, strict=True) for test in own]
        found = []
        for first in range(0, len(jobs), len(members)):
            some = (jobs + jobs)[first : first + len(members)]  # always as many, for one compilation
            found += self.members.test(*((x, blocks.sequences(test.first, test.rows.shape[1])) for x, test in some))
        returns, paid = np.moveaxis(np.concatenate(found[: len(jobs)]), -1, 0)
        rows, real = (np.concatenate([getattr(test, name) for _, test in jobs]) for name in ("rows", "counted"))
        counted = real & current[blocks.block_of(rows)]
        in_units = np.where(counted, returns, 0) / blocks.risk
        net, weights, risk = map(tf.constant, (in_units, counted.astype(float), np.float64(blocks.risk)))
        score = self._algorithm.score(net, weights, risk) + self._conviction(blocks) * bonus_for_strength(net, weights)
        figures = figures_of(blocks, rows[real], returns[real], paid[real], current)
        return float(score) if np.isfinite(score) else -np.inf, figures

    def _held_out_of(self, search: Search) -> HeldOut:
        """Return the kept round's figures, and whether they call for staying flat."""
        figures = search.kept.figures
        found = HeldOut(
            **figures._asdict() | {"blocks": table_of(figures)},
            least_t=self._algorithm.least_t,
            flat=False,
            features=pd.Series(search.features, dtype=float, name="weight"),
            network=search.kept.score > search.linear.score if self._policy.from_bars.smoothed else None,
        )
        return replace(found, flat=self._algorithm.stay_flat and (found.could_be_luck or found.faded))

    def _commit(self, search: Search, row: dict[str, float]) -> None:
        """End a round: give the policy the kept weights, and add the round's row to the curve."""
        flat = self._held_out_of(search).flat
        with uninterrupted():
            self.members.assign(search.kept.weights)
            self._policy.head.flat.assign(float(flat))
            self.search = search
            self.curve.append(row)


def _after_round(search: Search, found: Checkpoint, least_gain: float) -> Search:
    """Update the checkpoints and the patience. A part round leaves no trace on later ones, so a cap can be lifted."""
    best = found if found.score > search.best.score else search.best
    kept = best if best.score > search.linear.score else search.linear
    if search.updates % UPDATES:
        return search._replace(kept=kept)
    stale = 0 if found.score > max(search.best.score + least_gain, search.linear.score) else search.stale + 1
    return search._replace(best=best, kept=kept, stale=stale)
