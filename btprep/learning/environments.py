"""Prepares an agent to train in a Gymnasium environment: the policy's defaults, the checks, and any fitting."""

import hashlib
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
import pandas as pd

from btprep._runtime.randomness import Purpose, rng_for
from btprep._runtime.settings import require_memory
from btprep.data.instruments import Instruments, fingerprint
from btprep.data.names import PRICES
from btprep.errors import ConfigError, suggest
from btprep.layers.base import TIME
from btprep.learning.algorithm import Algorithm
from btprep.learning.preparation import AgentSpec, check_head, training_cache
from btprep.learning.workers.gym_actor import GymBackend
from btprep.learning.workers.inference import InferenceStep
from btprep.learning.workers.spaces import FlatSpaces, Spaces, spaces_of
from btprep.learning.workers.vector_env import MakeEnv, VectorEnv, for_children
from btprep.market import Market
from btprep.market.panels import available_columns
from btprep.simulation.cache import panels_for
from btprep.strategies.policies import AccountStream, Policy
from btprep.strategies.policies.acting import PolicyStrategy
from btprep.strategies.policies.heads import head_for

SAMPLE_STEPS = 2_000
COPIES_OF_A_ROUND = 4  # the actor's steps and its record, the pool's, and the learner's
SETTINGS_TO_MATCH = "positions", "continuous", "decide_every", "portfolio", "pair"  # define the spaces
EXAMPLE = 'lambda: gymnasium.make("CartPole-v1")'


class Environment(NamedTuple):
    """An environment to train in: the function that makes it, an example instance, and its spaces."""

    make: MakeEnv
    example: gym.Env
    spaces: Spaces

    @property
    def bars(self) -> Instruments:
        return self.example.unwrapped.bars if self.spaces.market else {}  # type: ignore[attr-defined]


def is_environment(given: object) -> bool:
    """Return whether the argument of `fit` is meant as an environment, valid or not, rather than as bars."""
    return callable(given) or isinstance(given, gym.Env | gym.vector.VectorEnv)


@contextmanager
def open_env(make_env: MakeEnv) -> Iterator[gym.Env]:
    """Yield a checked environment from `make_env`, and close it afterwards."""
    if not callable(make_env):
        raise ConfigError(f"The agent needs a function that makes an environment, as in {EXAMPLE}, not {make_env!r}.")
    env: Any = make_env()
    if isinstance(env, gym.vector.VectorEnv):
        env.close()
    if not isinstance(env, gym.Env):
        raise ConfigError(
            f"The function returned {env!r:.200}, but must make one gymnasium.Env, as in {EXAMPLE}. The agent batches "
            "them itself: say how many with Workers(envs=...)."
        )
    with closing(env):
        yield env


def adapt_to_env(spec: AgentSpec, env: gym.Env) -> Spaces:
    """Build the policy for its first environment, or check that it suits a later one. Return the spaces."""
    policy, spaces = spec.policy, spaces_of(env)
    if spaces.market:
        _check_market(spec.market, spaces.market)
    if not policy.built:
        _build(spec, spaces)
    _check_spaces(policy, spaces)
    check_head(policy, spec.algorithm)
    return spaces_of(env, policy.warmup)


def gym_backend(spec: AgentSpec, environment: Environment) -> GymBackend:
    """Check the setup and return the backend for training."""
    policy, _, algorithm, workers, seed = spec
    (make_env, env, spaces), bars = environment, environment.bars
    _check_auxiliary(algorithm)
    pickled = for_children(make_env, spaces, env.spec.id if env.spec else "") if workers.processes else None
    _fit_features(policy, spaces, env, bars, seed)
    inference = cache(partial(InferenceStep, policy, spaces))
    steps = algorithm.steps_kept(workers.envs) + COPIES_OF_A_ROUND * workers.envs * algorithm.unroll
    require_memory(
        steps * inference(1).bytes_in_a_record,
        f"Keeping the observations of {steps:,} steps",
        "Use fewer environments, a shorter unroll or window, fewer features or a smaller replay.",
    )
    return GymBackend(make_env, spaces, inference, pickled, _fingerprint(make_env, env, bars))


def play(policy: Policy, spaces: Spaces, env: gym.Env, seeds: Sequence[int]) -> np.ndarray:
    """Run one episode for each seed with the most likely actions, and return the episodes' total rewards."""
    inference, vector_env = InferenceStep(policy, spaces, 1), _vector_of_one(env, spaces)
    returns, state, noise = np.zeros(len(seeds)), inference.initial_state, inference.no_noise
    for episode, seed in enumerate(seeds):
        timestep = vector_env.reset([seed])
        while not timestep.final[0]:
            state, decided = inference(state, timestep, noise, range(1))
            timestep = vector_env.step(decided["action"])
            returns[episode] += timestep.reward[0]
    return returns


def _build(spec: AgentSpec, spaces: Spaces) -> None:
    columns = [name for name in spaces.columns if name != TIME]
    if isinstance(spaces, FlatSpaces):
        head_for(spaces.choices, spec.algorithm.head)  # raises, if it must, before the policy is changed
        _replace_market_defaults(spec.policy, spaces)
    else:
        columns = list(dict.fromkeys([*PRICES, *columns]))
    spec.build(columns, spaces.choices, spaces.action_size)


def _replace_market_defaults(policy: Policy, spaces: FlatSpaces) -> None:
    """Replace the default features and encoder, which mean nothing outside a market."""
    if any(isinstance(each, AccountStream) for each in policy.streams.values()):
        raise ConfigError("The policy has an AccountStream, but this environment has no account. Leave it out.")
    for each in policy.streams.values():
        each.default_to(spaces.plain_features(), plain_encoder=True)


def _check_spaces(policy: Policy, spaces: Spaces) -> None:
    if (policy.choices, policy.action_size) != (spaces.choices, spaces.action_size):
        raise ConfigError(
            f"The policy was built for {_actions_text(policy)}, but the environment has {_actions_text(spaces)}. "
            "Keep to that, or start a new policy."
        )
    for name in policy.columns_read:
        if name not in spaces.columns:
            raise ConfigError(
                f"The policy reads the column {name!r}, which the environment's observations lack. "
                f"{suggest(name, spaces.columns)}"
            )


def _check_auxiliary(algorithm: Algorithm) -> None:
    for task in ("return_prediction", "oracle"):
        if hasattr(algorithm, "auxiliary") and getattr(algorithm.auxiliary, task):
            raise ConfigError(f"{task} needs the bars ahead, which an environment does not show. Set it to 0.")


def _check_market(own: Market, offered: Market) -> None:
    for name in SETTINGS_TO_MATCH:
        if getattr(own, name) != getattr(offered, name):
            raise ConfigError(
                f"The agent's market has {name} = {getattr(own, name)!r}, but the environment's has "
                f"{getattr(offered, name)!r}. Give both the same Market."
            )


def _actions_text(part: Policy | Spaces) -> str:
    if part.action_size is None:
        return f"a market with {part.choices or 'continuous'} positions"
    return f"a choice of {part.choices} actions" if part.choices else f"actions of {part.action_size} numbers"


def _fingerprint(make_env: MakeEnv, env: gym.Env, bars: Instruments) -> str:
    """Return a digest of the environment. A false difference is harmless: it only empties the replay."""
    try:
        return "gym:" + hashlib.sha256(cloudpickle.dumps((make_env, str(env), bars and fingerprint(bars)))).hexdigest()
    except Exception:  # whatever the user's objects raise
        return f"gym:{uuid.uuid4()}"


def _vector_of_one(env: gym.Env, spaces: Spaces) -> VectorEnv:
    """Wrap one environment as a `VectorEnv`. The caller still has to close the environment."""
    vector_env = VectorEnv(lambda: env, spaces, range(1), threading.Event())
    vector_env.open()
    return vector_env


def _fit_features(policy: Policy, spaces: Spaces, env: gym.Env, bars: Instruments, seed: int) -> None:
    """Fit standardisers on the environment's bars if those have every column, or else on random episodes."""
    if spaces.market and {*policy.columns} <= {*available_columns(spaces.market, bars)}:
        strategy = PolicyStrategy(policy, spaces.market)
        training_cache(strategy, spaces.market, bars, panels_for(strategy, spaces.market, bars))
    elif unfitted := [each.features for each in policy.market_streams().values() if not each.features.fitted]:
        episodes = [_as_frame(rows, policy, spaces) for rows in _random_episodes(policy, spaces, env, seed)]
        for features in unfitted:
            features.adapt(episodes)


def _random_episodes(policy: Policy, spaces: Spaces, env: gym.Env, seed: int) -> Iterator[np.ndarray]:
    """Take random actions, and yield the observed rows [N, C] of each asset in each episode."""
    vector_env, rng = _vector_of_one(env, spaces), rng_for(seed, Purpose.ACTING)
    timesteps = [vector_env.reset([int(rng.integers(2**31))])]
    shape = SAMPLE_STEPS, 1, spaces.action_size or timesteps[0].view.rows.shape[1]
    actions = rng.integers(policy.choices, size=shape) if policy.choices else rng.uniform(-1, 1, shape)
    timesteps += map(vector_env.step, actions)
    for first, end in pairwise([*np.flatnonzero([x.start[0] for x in timesteps]), len(timesteps)]):
        rows = [timesteps[first].history, *(x.view.rows for x in timesteps[first:end])]
        yield from np.concatenate([x for x in rows if x is not None], axis=2)[0]


def _as_frame(rows: np.ndarray, policy: Policy, spaces: Spaces) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=spaces.columns)
    seconds = frame[TIME] if TIME in policy.columns_read else np.zeros(len(frame))
    return frame.reindex(columns=policy.columns).set_index(pd.to_datetime(seconds, unit="s"))
