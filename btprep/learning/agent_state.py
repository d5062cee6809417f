"""All that an agent holds, and the steps that change it: meeting bars, fitting, and forgetting what it learnt.

`Agent` is the public face of this class. Walk-forwards, saved runs, sweeps and the commands work on it directly.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
import pandas as pd

from btprep import timers
from btprep._runtime.internals import layers_in
from btprep._runtime.locks import one_thread
from btprep._runtime.randomness import keras_seeded
from btprep.data.instruments import FEWEST_TO_JUDGE, Bars, Instruments, as_instruments
from btprep.data.schema import DataSchema, with_fingerprints
from btprep.errors import ConfigError, RunError
from btprep.evaluation.backtest import Backtester
from btprep.evaluation.look_ahead import refuse_leaking_columns
from btprep.layers import Features
from btprep.learning import environments
from btprep.learning.direct.held_out import HeldOut
from btprep.learning.monitors import open_ended_bar, progress_bar, tensorboard_logs
from btprep.learning.ppo import PPO
from btprep.learning.preparation import AgentSpec, check_trades, meet_bars, schema_of, traded, whole_number
from btprep.learning.registry import new_trainer
from btprep.learning.trainer import Callback, Curve, FitJob, Trainer
from btprep.learning.validation import Validation
from btprep.learning.workers.spaces import Spaces, spaces_of
from btprep.market import Market
from btprep.simulation.cache import FeatureCache
from btprep.simulation.ranges import pooled_schema, with_ranges
from btprep.strategies.ensembles import Ensemble
from btprep.strategies.model import as_strategy
from btprep.strategies.rules import Rule
from btprep.strategies.strategy import StrategyProtocol


class AgentState:
    """An agent's parts, with what it has learnt about its bars and the state of its training."""

    def __init__(self, spec: AgentSpec, left_out: Collection[str] = ()) -> None:
        """`left_out` names the parts that are only defaults, which an environment may still replace."""
        self.spec, self._left_out = spec, set(left_out)
        self.schema: DataSchema | None = None  # the kind of bars that it was trained on
        self.schema = self.schema_with_members()
        self.trainer: Trainer | None = None
        self.validation = Validation()
        self.recording: timers.Recording | None = None  # of the last fit that trained
        self.own_files: set[str] = set()  # digests of the runs that it was loaded from or saved as

    @cached_property
    def strategy(self) -> Any:
        """The policy as backtests and traders take it. It must have met some bars."""
        return as_strategy(self.spec.policy, self.spec.market)

    @cached_property
    def backtester(self) -> Backtester:
        return Backtester(self.strategy, self.spec.market)

    @property
    def steps(self) -> int:
        return self.trainer.steps if self.trainer else 0

    @property
    def curve(self) -> Curve:
        return self.trainer.curve if self.trainer else []

    @property
    def held_out(self) -> HeldOut | None:
        return self.trainer.held_out if self.trainer else None

    def meet(self, given: Bars, like: DataSchema | None = None) -> Instruments:
        """Check bars against the policy, and against `like` or the training bars. The first bars build the policy."""
        bars, (policy, market, *_) = as_instruments(given), self.spec
        meet_bars(self.spec, bars)
        self._left_out.discard("market")
        frames = traded(market, bars).values()
        if schema := like or self.schema:
            schema.compare(frames, self.strategy.columns_read)
        elif not policy._needs_learner and max(map(len, frames)) >= FEWEST_TO_JUDGE:
            self.schema = schema_of(market, bars)  # it may never be fitted, so its first bars stand for that
        return bars

    def meet_env(self, env: gym.Env) -> Spaces:
        """Check an environment against the policy, or build the policy for it. It may bring its own market."""
        self.require_policy("An environment")
        offered = spaces_of(env).market if "market" in self._left_out else None
        spec = self.spec._replace(market=offered or self.spec.market)
        spaces = environments.adapt_to_env(spec, env)
        self.spec = spec
        self._left_out.discard("market")
        return spaces

    def default_to_ppo(self) -> None:
        """Take PPO, and its default policy, in place of those that the user left out, unless the policy is built."""
        if "algorithm" in self._left_out and not self.spec.policy.built:
            policy = PPO().default_policy() if "policy" in self._left_out else self.spec.policy
            self.spec = self.spec._replace(policy=policy, algorithm=PPO())
            self._left_out.remove("algorithm")

    def require_policy(self, what: str) -> None:
        """Refuse `what` for a rule, a forecaster or an ensemble."""
        if not (policy := self.spec.policy)._needs_learner:
            raise ConfigError(f"{what} is for a Policy, which learns by acting, and not for a {type(policy).__name__}.")

    def fit(
        self,
        given: Any,
        steps: int | None,
        *,
        validation: Bars | None = None,
        progress: bool = False,
        callbacks: Sequence[Callback] = (),
        logs: str | PathLike | None = None,
        fold: int | None = None,
        cache: FeatureCache | None = None,
    ) -> None:
        """Train as `Agent.fit` does. For one `fold` of a walk-forward, the bars may be in a `cache` already."""
        policy, steps = self.spec.policy, None if steps is None else whole_number("steps", steps)
        training_it = one_thread(policy, "This policy is being trained already. Wait for that fit to end.")
        with training_it, timers.record(all_threads=False) as recording, ExitStack() as stack:
            job, trainer = self.prepare(given, fold, cache), self.current_trainer()
            schema = schema_of(self.spec.market, job.bars) if job.bars and not cache else self.schema
            held_out = {} if validation is None else self.meet(validation, like=schema)
            job = job._replace(validation=held_out, progress=progress)
            if (rounds := trainer.rounds(job, steps)) is None:
                trainer.run(job, steps, ())
                self.adopt(schema, None if steps == 0 else job)
                return
            monitors = list(map(stack.enter_context, self._monitors(job, rounds, logs)))
            self.adopt(schema, job if rounds else None)  # only now, so that bars that were refused leave no trace
            if rounds:
                self.recording = recording
                self.validation = self.validation if held_out else Validation()
                policy.learnt_from = with_fingerprints(policy.learnt_from, [*job.bars.values(), *held_out.values()])
            trainer.run(job, steps, [*monitors, *callbacks])
            if rounds and job.bars and any(x.features.lead_in for x in self.strategy.inputs.values()):
                self.adopt(schema, job)  # trainable features have moved

    def prepare(self, given: Any, fold: int | None = None, cache: FeatureCache | None = None) -> FitJob:
        """Check that the agent can train on these bars or in this environment, and have the trainer make them ready."""
        with ExitStack() as stack:
            if environments.is_environment(given):
                self.require_policy("Training in an environment")
                if self.spec.algorithm.head == "direct":
                    raise ConfigError("Direct learns through the market's own rules. Pass bars, or use PPO or VTrace.")
                example = stack.enter_context(environments.open_env(given))
                environment = environments.Environment(given, example, self.meet_env(example))
                job = FitJob(environment.bars, environment)
            elif cache:
                job = FitJob(given, fold=fold, cache=cache)
            else:
                job = FitJob(self.meet(given), fold=fold)
                if not isinstance(self.spec.policy, Rule | Ensemble):  # a rule learns nothing; members check their own
                    refuse_leaking_columns(self.spec.market, job.bars, self.strategy.columns_read)
            self.spec.check_trainable(first_time=self.trainer is None)
            return self.current_trainer().prepare(job)

    def current_trainer(self) -> Trainer:
        """Return the trainer, which is made on first use, and again whenever layers have been frozen or unfrozen."""
        self.trainer = self.trainer.renewed() if self.trainer else new_trainer(self.spec)
        return self.trainer

    def adopt(self, schema: DataSchema | None, job: FitJob | None) -> None:
        """Keep this schema as that of the training bars, and widen the features' ranges by those on the job's bars."""
        bars, cache = (job.bars, job.cache) if job else ({}, None)
        self.schema = schema and with_ranges(schema, self.schema, self.strategy, self.spec.market, bars, cache)

    def schema_with_members(self) -> DataSchema | None:
        """Add the ranges that an ensemble's members have now, since their own agents may train them at any time."""
        return pooled_schema(self.schema, [x.schema_with_members() if x else None for x in self._members])

    def tradable(self) -> tuple[StrategyProtocol, Market, DataSchema | None]:
        """Return the parts of a trader or an export. A rule needs no bars first, as it learns their kind live."""
        policy = self.spec.policy
        check_trades(policy)
        ready = policy.built and (self.schema or not policy._needs_learner)
        if not ready or not all(x.fitted for x in layers_in(policy) if isinstance(x, Features)):
            raise RunError("The agent has not been fitted to any bars, so it cannot trade them. Call fit(bars) first.")
        return self.strategy, self.spec.market, self.schema_with_members()

    def forget_from(self, moment: pd.Timestamp) -> None:
        """Start again if the policy, or a member, has learnt or chosen features from any bar from this moment on."""
        if self.spec.policy._knows_bars_from(moment.timestamp()):
            with keras_seeded(self.spec.seed):
                policy = self.spec.policy._untrained()
            for member in filter(None, self._members):
                member._forget_compiled()
                member.forget_from(moment)
            self.spec = self.spec._replace(policy=policy._with_present_members() if self._members else policy)
            self.trainer, self.validation, self.schema = None, Validation(), None
            self._forget_compiled()

    def start_afresh(self) -> None:
        """Forget any training that the policy came with. A sweep calls this on each new agent."""
        with keras_seeded(self.spec.seed):
            self.spec.policy._start_afresh()
        self._forget_compiled()

    def change_market(self, settings: Mapping[str, Any]) -> None:
        """Replace some of the market's settings, such as its costs, in an agent that has just been made or loaded."""
        self.spec = self.spec._replace(market=Market(**dict(self.spec.market) | dict(settings)))
        self._forget_compiled()

    @property
    def _members(self) -> list["AgentState | None"]:
        """The state of each member of an ensemble, or None for a member that has no agent."""
        policy = self.spec.policy
        return [agent and agent._state for agent in policy.agents] if isinstance(policy, Ensemble) else []

    def _monitors(self, job: FitJob, rounds: range, logs: str | PathLike | None) -> Iterator[AbstractContextManager]:
        """Yield the contexts whose callbacks watch the rounds of a fit."""
        policy = self.spec.policy
        if job.validation:
            yield self.validation.keeping_the_best(policy, self.backtester, job.bars, job.validation, rounds)
        if logs is not None:
            yield tensorboard_logs(Path(logs), policy)
        if job.progress and rounds:
            ends = self.spec.algorithm.default_steps is not None
            yield progress_bar(rounds.start, rounds.stop) if ends else open_ended_bar(rounds.start)

    def _forget_compiled(self) -> None:
        for name in ("strategy", "backtester"):
            vars(self).pop(name, None)
