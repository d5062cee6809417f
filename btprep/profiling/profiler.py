"""Profiles copies of an agent: as it is, and with each scanned setting changed in turn."""

import sys
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import Annotated, Any, NamedTuple

import keras
from pydantic import Field

from btprep._runtime.randomness import keras_seeded
from btprep._runtime.settings import Count, Settings, Window
from btprep.data import read_bars
from btprep.data.instruments import as_instruments
from btprep.errors import ConfigError
from btprep.learning.agent_state import AgentState
from btprep.learning.direct.algorithm import Direct
from btprep.learning.dqn import DQN
from btprep.learning.environments import is_environment, open_env
from btprep.learning.preparation import AgentSpec
from btprep.learning.workers.pool import Threads
from btprep.learning.workers.spaces import spaces_of
from btprep.market import Market
from btprep.profiling import measuring, stages
from btprep.profiling.measuring import SetupCosts, Usage, steps_in_a_round, time_rounds, usage_of
from btprep.profiling.result import Profile, stage_table
from btprep.simulation.cache import panels_for
from btprep.strategies.parts import acceptable, custom_objects_of, explained
from btprep.strategies.policies import Policy, Stream
from btprep.strategies.policies.acting import PolicyStrategy

AT_MOST = Field(max_length=32)

SERIAL_WORKERS = {"threads": 1, "asynchronous": False, "processes": False}  # so that stages never overlap in memory


class ProfileOptions(Settings, title="profile"):
    """The options of `Agent.profile`, checked."""

    rounds: Annotated[Count, Field(le=10_000)] = 16  # at the defaults, one episode
    window: Annotated[tuple[Window, ...], AT_MOST] = ()
    episode_bars: Annotated[tuple[Count, ...], AT_MOST] = ()
    threads: Annotated[tuple[Threads, ...], AT_MOST] = ()
    progress: bool = True


def profile(spec: AgentSpec, bars: Any, options: ProfileOptions) -> Profile:
    """Do the work of `Agent.profile`. `bars` is what `fit` takes, or price files, whose reading is measured too."""
    if is_environment(bars):
        return profile_loaded(spec, bars, None, options)
    read = read_bars if isinstance(bars, str | PathLike | list) else as_instruments
    return profile_loaded(spec, *usage_of(partial(read, bars)), options)


def profile_loaded(spec: AgentSpec, bars: Any, reading: Usage | None, options: ProfileOptions) -> Profile:
    """Profile as `profile` does, on bars that are already loaded. `reading` is what loading them took."""
    if isinstance(spec.algorithm, Direct) and (options.episode_bars or options.threads):
        raise ConfigError("Direct has no episodes and no workers, so only window can be scanned. Leave the others out.")
    if callable(bars) and options.episode_bars:
        raise ConfigError(
            "episode_bars cannot be scanned, since an environment ends its own episodes. Profile a function that makes "
            "it with each length."
        )
    own = ScanCase(AgentCopy(spec, bars), spec.workers.threads)
    scans = _scans(spec, bars, own, options)  # before anything is timed, so that a bad value is refused at once
    labels = {case: f"{name} = {x:,}" for name, scan in scans.items() for x, case in scan.items() if case != own}
    found: dict[ScanCase, Profile] = {}
    for case, label in ({own: "the agent as it is"} | labels).items():
        if options.progress:
            count = f" ({len(found) + 1} of {len(labels) + 1})" if labels else ""
            print(f"Profiling {label}{count}. Most of the wait is for compiling.", file=sys.stderr, flush=True)
        found[case] = case.copy.measure(case.threads, options.rounds, reading)
    return replace(found[own], scans={name: {x: found[scan[x]] for x in scan} for name, scan in scans.items() if scan})


class AgentCopy:
    """A built copy of an agent, perhaps with another window or episode length. It trains only when it is measured."""

    def __init__(self, spec: AgentSpec, bars: Any, window: int | None = None, episode_bars: int | None = None) -> None:
        self._bars, self._workers = bars, spec.workers
        market = spec.market.model_copy(update={"episode_bars": episode_bars or spec.market.episode_bars})
        workers = spec.workers.model_copy(update=SERIAL_WORKERS)
        copy = AgentSpec(copy_policy(spec.policy, window), market, spec.algorithm, workers, spec.seed).checked()
        self.serial = AgentState(copy, left_out=["market"] if market == Market() else [])  # for an environment's own
        self._building = measuring.build(self.serial, bars)
        copy_weights(copy.policy, spec.policy)

    def measure(self, threads: int, rounds: int, reading: Usage | None) -> Profile:
        """Time rounds with the agent's own workers, on this many threads. Other measurements are made only once."""
        agent = self.serial
        if isinstance(agent.spec.algorithm, Direct):
            setup, timed = measuring.measure_direct(agent, self._bars, rounds, self._building)
            table = stage_table(reading, setup, timed, fused={})
            took_time = table["once"] + table["per_round"] > 0
            return Profile(table[took_time], agent.steps // len(agent.curve), timed.seconds, 0.0)
        setup, fused = self._setup, self._fused
        if (workers := self._workers.model_copy(update={"threads": threads})) != agent.spec.workers:
            agent = AgentState(agent.spec._replace(workers=workers))
        timed = time_rounds(agent, self._bars, rounds)
        table = stage_table(reading, setup, timed, fused)
        return Profile(table, steps_in_a_round(agent.spec), timed.seconds, timed.stages.get("fused", 0.0))

    @cached_property
    def _setup(self) -> SetupCosts:
        return measuring.measure_setup(self.serial, self._bars, self._building)

    @cached_property
    def _fused(self) -> dict[str, Usage]:
        policy, market = self.serial.spec.policy, self.serial.spec.market
        if callable(self._bars):
            return stages.policy_costs(policy, self._workload(_positions_in(self._bars)))
        panels = panels_for(PolicyStrategy(policy, market), market, as_instruments(self._bars))
        panel = max(panels, key=len)  # an instrument that lists late may have no bars
        load = self._workload(len(panel.frames))
        return stages.policy_costs(policy, load) | {"broker": stages.broker_cost(market, panel.bars, load)}

    def _workload(self, positions: int) -> stages.Workload:
        spec, gauges = self.serial.spec, self._setup.gauges
        return stages.Workload(
            envs=spec.workers.envs,
            steps=spec.algorithm.unroll,
            positions=positions,
            stride=spec.market.decide_every,
            stored=callable(self._bars),
            updates=int(gauges["updates"]["last"]),
            batch=int(gauges["batch_size"]["last"]),
            passes=2 if isinstance(spec.algorithm, DQN) else 1,  # DQN also runs its target network
        )


class ScanCase(NamedTuple):
    """What one profile measures. Cases that differ only in their threads use the same copy."""

    copy: AgentCopy
    threads: int


def _scans(spec: AgentSpec, bars: Any, own: ScanCase, options: ProfileOptions) -> dict[str, dict[int, ScanCase]]:
    """Make the case of each scanned value. A value that the agent already has uses its `own` case."""

    def changed(**setting: int) -> ScanCase:
        return own._replace(copy=AgentCopy(spec, bars, **setting))

    windows, length = windows_of(own.copy.serial.spec.policy), spec.market.episode_bars
    return {
        "window": {x: own if {x} == windows else changed(window=x) for x in options.window},
        "episode_bars": {x: own if x == length else changed(episode_bars=x) for x in options.episode_bars},
        "threads": {x: own._replace(threads=x) for x in options.threads},
    }


def _positions_in(make_env: Any) -> int:
    with open_env(make_env) as env:
        spaces = spaces_of(env)
        return spaces.view([spaces.blank()]).rows.shape[1]


def copy_policy(policy: Policy, window: int | None = None) -> Policy:
    """Copy a policy's design, perhaps with another window for the market's streams. It has new weights, or none."""
    with explained("The policy", "cannot be copied"), keras.saving.custom_object_scope(custom_objects_of(policy)):
        config = acceptable(keras.saving.serialize_keras_object(policy))
        if window:
            config = _with_window(config, windows_of(policy), window)
        with keras_seeded(0):
            copy = keras.saving.deserialize_keras_object(config)
    for name, stream in policy.streams.items():
        if isinstance(stream, Stream) and not window:  # a default encoder may yet give way to an environment's
            copy.streams[name].chose_encoder = stream.chose_encoder
    if window and windows_of(copy) != {window}:
        raise ConfigError(
            f"The window of {type(policy).__name__} cannot be set to {window}, since it was not given as an argument. "
            "Pass window=... to the policy or to its encoder."
        )
    return copy


def copy_weights(copy: Policy, policy: Policy) -> None:
    """Copy each weight whose shape matches, and whether it is frozen.

    Both change the costs: what is frozen needs no gradient, and a trained policy trades less often.
    """
    if len(copy.weights) == len(policy.weights):
        for new, old in zip(copy.weights, policy.weights, strict=True):
            new.trainable = old.trainable
            if new.shape == old.shape:
                new.assign(old)


def windows_of(policy: Policy) -> set[int]:
    return {stream.window for stream in policy.streams.values() if isinstance(stream, Stream)}


def _with_window(config: Any, old: set[int], new: int) -> Any:
    """Return a Keras config with the `old` windows replaced, except in account streams and preprocessors."""
    if isinstance(config, list | tuple):
        return type(config)(_with_window(part, old, new) for part in config)
    if not isinstance(config, dict) or config.get("class_name") == "AccountStream":
        return config
    changed: dict[str, Any] = {}
    for key, value in config.items():
        if key == "window" and isinstance(value, int) and value in old:
            changed[key] = new
        elif key in ("batch_shape", "build_input_shape") and value and len(value) == 3 and value[1] in old:
            changed[key] = [value[0], new, value[2]]
        elif key != "build_config":  # it is built afresh, for the new shapes
            changed[key] = value if key == "preprocessor" else _with_window(value, old, new)
    return changed
