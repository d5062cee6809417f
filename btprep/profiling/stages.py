"""Compiles and times, one by one, the stages that training fuses into two compiled calls, at training's shapes."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import Compiled, to_tensors
from btprep._runtime.graphs import Nest, scan
from btprep.data.instruments import Universe
from btprep.layers.causality import example_input
from btprep.learning.optimiser import OptimiserState, adam_step
from btprep.market import Market
from btprep.market.broker import settle
from btprep.market.orders import order
from btprep.market.state import Account, Bar, Ledger, open_accounts, rows_of
from btprep.profiling.measuring import Usage, usage_of
from btprep.strategies.policies import AccountStream, Policy, Stream

MIN_CALLS, MIN_SECONDS = 5, 0.2


class Workload(NamedTuple):
    """The shapes and counts of the policy's work in one round of training."""

    envs: int
    steps: int  # in a sequence
    positions: int  # decided by one environment at each step
    stride: int  # bars in a step
    stored: bool  # each step has its own window, as with a Gymnasium environment
    updates: int
    batch: int  # sequences in an update
    passes: int  # forward passes in an update

    @property
    def rows(self) -> int:
        return self.batch * self.positions

    def segments(self, context: int) -> tuple[int, int]:
        """Return how many segments a stream is given in an update, and the bars in each."""
        if self.stored:
            return self.rows * self.steps, context + 1
        return self.rows, context + (self.steps - 1) * self.stride + 1

    @property
    def forwards(self) -> float:
        """The forward passes over a batch in one round. Acting counts as the equivalent number of them."""
        return self.updates * self.passes + self.envs / self.batch


class Network(NamedTuple):
    """A stage to time: `function(*inputs)`, with gradients for `weights` and the first `watched` inputs."""

    function: Callable[..., Nest]
    inputs: Sequence[Nest]
    weights: Sequence[keras.Variable]
    watched: int = 0


def policy_costs(policy: Policy, load: Workload) -> dict[str, Usage]:
    """Measure the seconds that each stage takes in a round, and the memory of one call."""
    passes = partial(_forward_and_backward, load=load, xla=policy.xla)
    preprocessing = _preprocessing(policy, load)
    forward, backward = passes(_encoders(policy, load, watched=bool(preprocessing.weights)))
    return {
        "preprocessing": _together(*passes(preprocessing)),
        "encoder forward": forward,
        "encoder backward": backward,
        "recurrent core": _together(*passes(_cores(policy, load))),
        "optimiser": _optimiser_cost(policy, load),
    }


def broker_cost(market: Market, bars: Bar, load: Workload) -> Usage:
    """Time the broker on a round's bars for every environment, with a new position at each. `bars` are [N, A]."""
    count, rng = load.steps * load.stride, np.random.default_rng(0)
    rows = np.maximum(len(bars.close) + np.arange(-count - 1, 0), 0)[:, None].repeat(load.envs, axis=1)
    positions = rng.uniform(-1, 1, (count, load.envs, load.positions))

    def trade(account: Account, row: tuple[tf.Tensor, Bar, Bar]) -> tuple[Account, Ledger]:
        position, close, following = row
        entry = settle(tnp, market, order(tnp, market, account, position, close), following)
        return entry.after, entry

    steps = positions, rows_of(bars, rows[:-1]), rows_of(bars, rows[1:])
    return _measure(partial(scan, trade), open_accounts(market, load.envs, bars.close.shape[1]), steps, xla=True)


def _preprocessing(policy: Policy, load: Workload) -> Network:
    """Return the part of preprocessing that cannot be cached: trainable features and the preprocessor."""
    streams = [x for x in policy.market_streams().values() if x.features.weights or x.preprocessor is not None]
    parts = [part for x in streams for part in (x.features, x.preprocessor) if part is not None]

    def preprocess(*cached: tf.Tensor) -> list[tf.Tensor]:
        return [stream.preprocess(stream.as_input().finish(x)) for stream, x in zip(streams, cached, strict=True)]

    return Network(preprocess, [_example_cache(stream, load) for stream in streams], _weights_of(parts))


def _encoders(policy: Policy, load: Workload, watched: bool) -> Network:
    market = list(policy.market_streams().values())
    account = [stream for stream in policy.all_streams().values() if isinstance(stream, AccountStream)]
    shapes = [(*load.segments(x.window - 1), x.channels) for x in market]
    shapes += [(load.rows * load.steps, x.window, x.channels) for x in account]
    encoders = [x.encode_channels for x in market] + [x.encoder for x in account]

    def encode(*channels: tf.Tensor) -> list[tf.Tensor]:
        return [encoder(x) for encoder, x in zip(encoders, channels, strict=True)]

    weights = _weights_of([stream.encoder for stream in (*market, *account)])
    return Network(encode, list(map(_noise, shapes)), weights, watched=len(market) if watched else 0)


def _cores(policy: Policy, load: Workload) -> Network:
    cores = [trunk.core for trunk in policy.trunks]
    xs = [_noise((load.steps, load.rows, core.widths[0])) for core in cores]
    states = [_noise((load.rows, core.recurrent_size)) for core in cores]

    def unroll(xs: list[tf.Tensor], states: list[tf.Tensor], keep: tf.Tensor) -> list[tf.Tensor]:
        return [core(x, state, keep)[0] for core, x, state in zip(cores, xs, states, strict=True)]

    return Network(unroll, [xs, states, np.ones((load.steps, load.rows, 1), np.float32)], _weights_of(cores), 1)


def _optimiser_cost(policy: Policy, load: Workload) -> Usage:
    flat = np.abs(_noise((sum(int(np.prod(weight.shape)) for weight in policy.trainable_weights),)))
    step = partial(adam_step, learning_rate=1e-3, max_norm=1.0)
    cost = _measure(step, OptimiserState(flat, flat, flat, np.float32(0)), flat, xla=policy.xla)
    return cost._replace(seconds=cost.seconds * load.updates)


def _forward_and_backward(network: Network, load: Workload, xla: bool) -> tuple[Usage, Usage]:
    """Measure both passes. The backward one cannot run alone, so its cost is what it adds to the forward one's."""

    def differentiate(*inputs: Nest) -> Nest:
        sources = [*(weight.value for weight in network.weights), *tf.nest.flatten(inputs[: network.watched])]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            outputs = network.function(*inputs)
        gradients = tape.gradient(outputs, sources, output_gradients=outputs)
        return outputs, [tf.convert_to_tensor(x) for x in gradients if x is not None]

    if not network.inputs:
        return Usage(), Usage()
    forward = _measure(network.function, *network.inputs, xla=xla)
    both = _measure(differentiate, *network.inputs, xla=xla) if network.weights or network.watched else forward
    backward = Usage(max(both.seconds - forward.seconds, 0) * load.updates, max(both.peak - forward.peak, 0))
    return forward._replace(seconds=forward.seconds * load.forwards), backward


def _together(forward: Usage, backward: Usage) -> Usage:
    return Usage(forward.seconds + backward.seconds, forward.peak + backward.peak)


def _measure(function: Callable[..., Nest], *inputs: Nest, xla: bool) -> Usage:
    call = partial(Compiled(function, xla=xla), *to_tensors(inputs))
    return Usage(max(_seconds_of(call) - _seconds_of_an_empty_call(), 0), usage_of(call)[1].peak)


@cache
def _seconds_of_an_empty_call() -> float:
    """Time the overhead of a compiled call, which a stage does not pay when it is fused."""
    return _seconds_of(partial(Compiled(tf.negative, xla=True), tf.zeros(1)))


def _seconds_of(call: Callable[[], object]) -> float:
    """Return the median time of a call, once it has been compiled."""
    call()  # compiles
    times, deadline = list[float](), time.perf_counter() + MIN_SECONDS
    while len(times) < MIN_CALLS or time.perf_counter() < deadline:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _example_cache(stream: Stream, load: Workload) -> np.ndarray:
    """Make cached features from plausible bars, since a layer may need prices that are positive and in order."""
    (count, rows), columns = load.segments(stream.context), stream.features.columns
    bars = pd.DataFrame(example_input(columns, stream.features.warmup + rows)[0], columns=columns)
    bars.index = pd.to_datetime(bars.pop("time"), unit="s")
    universe = Universe.of([bars] * (1 + stream.features.cross_sectional))
    cached = stream.features.evaluate(universe, "cached").popitem()[1]
    return cached[None, -rows:].astype(stream.cache_dtype).repeat(count, axis=0)


def _weights_of(layers: Sequence[keras.Layer]) -> list[keras.Variable]:
    return list({id(weight): weight for layer in layers for weight in layer.trainable_weights}.values())


def _noise(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)
