"""`Direct`'s rounds: update the members, test each on its block, keep the best round, and stop when none is better."""

import math
import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from btprep._runtime.interrupts import uninterrupted
from btprep._runtime.randomness import Purpose, rng_for
from btprep.errors import BtprepWarning, TrainingError
from btprep.learning.algorithm import value_at
from btprep.learning.direct.algorithm import Direct, HeldOut
from btprep.learning.direct.blocks import Blocks
from btprep.learning.direct.members import Member, Members, Rates
from btprep.learning.trainer import Callback, Progress
from btprep.market import Market
from btprep.strategies.policies import Policy
from btprep.timers import timer

UPDATES = 25  # in a round
FREE_UPDATES = 50  # Costs come in over these. At full cost from the start, a policy learns not to trade before why to.
SMOOTHING = 0.02  # the least weight of an update in the moving average of weights
MEAN_MAY_LOSE = 0.1  # of one member's score on the training bars, which that member fits more closely
LEAST_GAIN = 0.05  # in standard errors. A round that improves the held-out score by less does not renew the patience.


class Checkpoint(NamedTuple):
    """The weights to trade after a round, and how the members did on their blocks."""

    weights: np.ndarray
    score: float
    sharpe: float
    t: float
    gross_t: float


class Search(NamedTuple):
    """Training on one set of bars, as far as it has come."""

    fingerprint: str
    start: np.ndarray  # the policy's weights before it had learnt anything here
    members: list[Member]
    updates: int
    best: Checkpoint  # of the whole rounds
    kept: Checkpoint  # what the policy holds: that, or a better one from a round that a cap cut short
    stale: int  # rounds since the score last rose


class DirectTrainer:
    """Runs `Direct` for an agent, and keeps the learning curve. A round happens whole or not at all."""

    def __init__(self, policy: Policy, market: Market, algorithm: Direct, seed: int) -> None:
        self._policy, self._algorithm, self._seed = policy, algorithm, seed
        self.trainable = [weight.trainable for weight in policy.weights]
        self.members = Members(policy, market, algorithm)
        self.search: Search | None = None
        self.curve: list[dict[str, float]] = []

    @property
    def steps(self) -> int:
        return int(self.curve[-1]["steps"]) if self.curve else 0

    @property
    def held_out(self) -> HeldOut | None:
        if not self.search:
            return None
        return self._judged(self.search.kept, flat=bool(self._policy.head.flat.numpy()))

    def carry_on_from(self, old: "DirectTrainer") -> None:
        """Other weights are trainable than for `old`, so the search starts again from those that the policy has."""
        self.curve = old.curve

    def rounds(self, blocks: Blocks, steps: int | None) -> range:
        """The steps at which rounds would start if it never stopped by itself."""
        size = blocks.batch_size * blocks.unroll
        limit = 2**62 if steps is None else steps - steps % size
        first_time = steps and not (self.search and self.search.fingerprint == blocks.fingerprint)
        return range(self.steps, self.steps + max(limit, size if first_time else 0), size * UPDATES)

    def run(self, blocks: Blocks, steps: int | None, callbacks: Sequence[Callback]) -> None:
        rounds, patience = self.rounds(blocks, steps), self._algorithm.patience
        if not rounds:
            return
        search, size = self._search_on(blocks), rounds.step // UPDATES
        while search.stale < patience and self.steps < rounds.stop:
            began = time.perf_counter()
            count = min(UPDATES - search.updates % UPDATES, (rounds.stop - self.steps) // size)
            search, terms = self._learn(search, blocks, count)
            found = self._checkpoint(search, blocks)
            search = _noting(search, found, least_gain=LEAST_GAIN / blocks.decisions**0.5)
            row = {"steps": self.steps + count * size, **terms, "held_out_sharpe": found.sharpe, "held_out_t": found.t}
            self._commit(search, row | {"steps_per_second": count * size / (time.perf_counter() - began)})
            goal = min(rounds.stop, self.steps + (patience - search.stale) * rounds.step)
            for callback in callbacks:
                callback(Progress(self.steps, goal, self.curve[-1]))
        if self.held_out and self.held_out.flat:
            advice = (
                "To trade anyway, call agent.trade_anyway(), or train with Direct(stay_flat=False), which in a config "
                "is stay_flat = false under [algorithm]."
            )
            warnings.warn(f"{self.held_out} {advice}", BtprepWarning, stacklevel=3)

    def _search_on(self, blocks: Blocks) -> Search:
        """Other bars start again from the first weights, since later ones may know the new blocks already."""
        if self.search and self.search.fingerprint == blocks.fingerprint:
            return self.search
        self._policy.head.gain.assign(blocks.gain)
        start = self.search.start if self.search else self.members.policy_weights()
        untested = Checkpoint(start, -math.inf, 0.0, 0.0, 0.0)
        return Search(blocks.fingerprint, start, self.members.starting_from(start), 0, untested, untested, 0)

    @timer("learn")
    def _learn(self, search: Search, blocks: Blocks, count: int) -> tuple[Search, dict[str, float]]:
        """The search after `count` more updates, and the means of their terms."""
        algorithm, members, reports = self._algorithm, search.members, []
        offset = rng_for(self._seed, Purpose.LEARNING).random()
        for update in range(search.updates, search.updates + count):
            step = self.steps + (update - search.updates) * blocks.batch_size * blocks.unroll
            rates = {
                "learning_rate": value_at(algorithm.learning_rate, step),
                "penalty": algorithm.sparsity / blocks.decisions**0.5,
                "cost_share": min(update / FREE_UPDATES, 1),
                "smoothing": max(4 / (4 + update), SMOOTHING),
                "risk": blocks.risk,
            }
            given = Rates(**{name: np.float32(x) for name, x in rates.items()})
            members, terms = self.members.update(members, *blocks.batch(update, offset), given)
            reports.append(terms)
        means = {name: float(np.mean([x[name] for x in reports])) for name in reports[0]}
        if not all(np.isfinite(x).all() for x in [*means.values(), *(member.smoothed for member in members)]):
            raise TrainingError(
                f"The loss or the weights stopped being finite after {self.steps:,} steps. The agent is as it was "
                "before that round. Lower the learning rate, and check that the features stay near unit scale."
            )
        return search._replace(members=members, updates=search.updates + count), means

    def _checkpoint(self, search: Search, blocks: Blocks) -> Checkpoint:
        """The members' held-out figures, and the weights that stand for them all.

        Those are their mean, which for a linear policy is their ensemble. But deep members can drift so far apart that
        their mean is no good, and then the one nearest to it stands in.
        """
        members = np.stack([member.smoothed for member in search.members])
        mean, figures = members.mean(axis=0), self._backtest(members, blocks)
        if figures[0] > search.best.score:
            central = members[np.linalg.norm(members - mean, axis=1).argmin()]
            of_mean, of_central = (self._backtest([x] * len(members), blocks)[0] for x in (mean, central))
            if of_mean < of_central - MEAN_MAY_LOSE * abs(of_central):
                return Checkpoint(central, *figures)
        return Checkpoint(mean, *figures)

    @timer("test")
    def _backtest(self, members: Sequence[np.ndarray] | np.ndarray, blocks: Blocks) -> tuple[float, ...]:
        """The figures of a `Checkpoint`, when each block is traded with the weights given for it."""
        jobs = [(x, test) for x, own in zip(members, blocks.tests, strict=True) for test in own]
        found = []
        for first in range(0, len(jobs), len(members)):
            some = (jobs + jobs)[first : first + len(members)]  # always as many, for one compilation
            found += self.members.test(*((x, blocks.sequences(test.first, test.rows.shape[1])) for x, test in some))
        returns, paid = np.moveaxis(np.concatenate(found[: len(jobs)]), -1, 0)
        rows, counted = (np.concatenate([getattr(test, name) for _, test in jobs]) for name in ("rows", "counted"))
        in_units = np.where(counted, returns, 0) / blocks.risk
        score = self._algorithm.score(*map(tf.constant, (in_units, counted.astype(float), np.float64(blocks.risk))))
        net, gross = (blocks.sharpe_and_t(rows[counted], x[counted]) for x in (returns, returns + paid))
        return float(score), *net, gross[1]

    def _judged(self, kept: Checkpoint, flat: bool = False) -> HeldOut:
        return HeldOut(kept.sharpe, kept.t, kept.gross_t, self._algorithm.least_t, flat)

    def _commit(self, search: Search, row: dict[str, float]) -> None:
        with uninterrupted():
            self.members.assign(search.kept.weights)
            self._policy.head.flat.assign(float(self._algorithm.stay_flat and self._judged(search.kept).could_be_luck))
            self.search = search
            self.curve.append(row)


def _noting(search: Search, found: Checkpoint, least_gain: float) -> Search:
    """The search once it has `found` this. Part of a round leaves no trace on later ones, so a cap can be lifted."""
    kept = found if found.score > search.best.score else search.best
    if search.updates % UPDATES:
        return search._replace(kept=kept)
    stale = 0 if found.score > search.best.score + least_gain else search.stale + 1
    return search._replace(best=kept, kept=kept, stale=stale)
