"""What must hold before the first step. Memory is estimated low: only what cannot fit is refused."""

from collections.abc import Sequence

import keras

from btprep.algorithms.choice import Algorithm
from btprep.encoders import CausalConv
from btprep.errors import ConfigError, DataError
from btprep.market import Market
from btprep.market.tape import Tape
from btprep.memory import require_memory
from btprep.policies import Policy
from btprep.policies.streams import Stream
from btprep.workers import Workers

FLOAT = 4
COPIES_OF_A_WEIGHT = 7  # itself, its gradient, Adam's two moments, and all but the gradient again for rolling back


def check_minibatches(algorithm: Algorithm, workers: Workers) -> None:
    replayed = algorithm.sequences_replayed(workers.envs) if hasattr(algorithm, "sequences_replayed") else 0
    if hasattr(algorithm, "minibatches") and algorithm.minibatches > workers.envs + replayed:
        raise ConfigError(
            f"minibatches is {algorithm.minibatches}, but each takes at least one sequence, and a round has "
            f"{workers.envs + replayed} as envs is {workers.envs}. Use fewer minibatches or more environments."
        )


def check_head(policy: Policy, algorithm: Algorithm) -> None:
    if policy.head.kind != algorithm.head:
        built = "DQN" if policy.head.kind == "q" else "PPO or VTrace"
        raise ConfigError(
            f"The policy's head was built for {built}, and means nothing to {type(algorithm).__name__}. Keep to "
            f"{built}, or start a new policy, which may be given the same encoder."
        )


def check_replay_fits(policy: Policy, algorithm: Algorithm, workers: Workers) -> None:
    steps = algorithm.steps_kept(workers.envs)
    require_memory(FLOAT * steps * (policy.memory_size + 16), f"A replay of {steps:,} steps", "Lower replay_steps.")


def check_precision() -> None:
    if keras.config.dtype_policy().name != "float32":
        raise ConfigError(
            f"Keras's global dtype policy is {keras.config.dtype_policy().name}, but an agent needs float32. "
            'Call keras.config.set_dtype_policy("float32") before making its policy.'
        )


def check_trades(policy: Policy) -> None:
    if policy.built and not policy.is_for_market:
        raise ConfigError(
            "The policy was built for an environment that is not a market, so it cannot trade bars. Run it with "
            "agent.play(env), or train a new one on bars or on btprep's environments with raw observations."
        )


def check_actions(policy: Policy, market: Market) -> None:
    check_trades(policy)
    if policy.choices != market.choices:
        built, offered = (f"{n} positions" if n else "a continuous position" for n in (policy.choices, market.choices))
        raise ConfigError(
            f"The policy was built for {built}, but the market has {offered}. Keep to that, or start a new policy."
        )


def check_weights_fit(policy: Policy) -> None:
    """Before the policy is built, since building is what would use the memory."""
    trees = [stream.encoder for stream in policy.streams.values() if isinstance(stream.encoder, CausalConv)]
    weights = sum(3 * units**2 for units in policy.settings.units)
    weights += sum(2 * (tree.levels - 1) * tree.filters**2 for tree in trees)
    require_memory(FLOAT * COPIES_OF_A_WEIGHT * weights, "Training the policy's weights", "Use fewer units or filters.")


def check_enough_bars(policy: Policy, algorithm: Algorithm, market: Market, tapes: Sequence[Tape]) -> None:
    bars, rollout = max(len(view) for tape in tapes for view in tape.views), algorithm.unroll * market.decide_every + 1
    if bars < policy.warmup + rollout:
        raise DataError(
            f"Training needs {policy.warmup + rollout} bars ({policy.warmup} to warm up the features and fill the "
            f"window, and {rollout} for one rollout), but it has {bars}. Shorten the window, the longest period or "
            "the unroll, or supply more bars."
        )


def check_round_fits(
    policy: Policy, algorithm: Algorithm, workers: Workers, market: Market, tapes: Sequence[Tape]
) -> None:
    envs, steps, streams = workers.envs, algorithm.unroll, policy.market_streams().values()
    bars, positions = sum(map(len, tapes)), len(tapes[0].views)
    cached = bars * sum(len(stream.features.channel_names) for stream in streams)
    stored = 4 * envs * steps * (policy.memory_size + 32)  # by the rollout, the replay and the learner
    encoding = sum(envs * _floats_to_encode(stream, steps * market.decide_every) for stream in streams)
    require_memory(
        FLOAT * positions * (cached + stored + encoding),
        f"Training {envs:,} environments for {steps:,} steps a round on {bars:,} bars",
        "Use fewer environments, a shorter unroll or window, or fewer features.",
    )


def _floats_to_encode(stream: Stream, steps: int) -> int:
    """For one sequence: its features and a few layers of the encoder, at each position that the encoder visits."""
    positions = stream.reach + steps if stream.plan.along_series else stream.window * steps
    return positions * (2 * len(stream.features.channel_names) + 4 * getattr(stream.encoder, "filters", 0))
