"""A policy's step for environments that are stepped in Python: features, encoders, core and head in one call."""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import Compiled
from btprep._runtime.graphs import Nest, fold, restart, unfold
from btprep.errors import DataError
from btprep.layers.base import TIME
from btprep.learning.batches import WINDOW, Records, StoredObservations
from btprep.learning.workers.spaces import Spaces, View
from btprep.learning.workers.vector_env import TimeStep
from btprep.simulation.cache import LARGEST_FEATURE
from btprep.strategies.policies.parts import is_btprep
from btprep.strategies.policies.policy import AccountObservation, Policy
from btprep.strategies.policies.streams import Stream
from btprep.timers import timer

Flat = Nest  # the arrays of B environments side by side, float64 [B, M]


class Track(NamedTuple):
    """Where one stream stands, with assets folded into B."""

    state: Nest  # of its features
    window: tf.Tensor  # [B * A, reach + 1, K], the latest of what they cache


class Minds(NamedTuple):
    """What the policy carries from step to step in B environments."""

    tracks: dict[str, Track]
    memory: tf.Tensor
    last_action: tf.Tensor


class InferenceStep:
    """It keeps no state, so threads can share it."""

    def __init__(self, policy: Policy, spaces: Spaces) -> None:
        self._policy, self._spaces, self._streams = policy, spaces, policy.market_streams()
        # Features always take the time, though none reads it where there is none.
        self._picks = [spaces.columns.index(x) if x in spaces.columns else 0 for x in (*policy.columns, TIME)]
        xla = policy.xla and all(is_btprep(stream.features) for stream in self._streams.values())
        self._compiled_step = Compiled(self._step, xla=xla)
        self._compiled_catch_up = Compiled(self._catch_up, xla=False)  # too rare to repay XLA's time
        blank = spaces.blank()
        self._view, self._history = spaces.view([blank]), spaces.history([blank])
        self._fresh = self._new_minds(self._view.rows.shape[1])
        self._inputs = self._view, np.ones(1, bool), self.no_noise(1)

    @property
    def action_size(self) -> int:
        return self._fresh.last_action.shape[1]

    @property
    def bytes_in_a_record(self) -> int:
        return sum(x.numpy().nbytes for x in [self._fresh.memory, *(x.window for x in self._fresh.tracks.values())])

    def new_minds(self, count: int) -> Flat:
        return tf.repeat(_pack(tnp, self._fresh, 1), count, axis=0)

    def no_noise(self, count: int) -> np.ndarray:
        """With this, it takes its most likely actions."""
        shape = self._policy.head.noise(np.random.default_rng(0), (count, self.action_size)).shape
        return np.zeros(shape, np.float32)

    def compile_for(self, count: int) -> None:
        history = None if self._history is None else self._history.repeat(count, axis=0)
        self._run(self.new_minds(count), history, *tf.nest.map_structure(lambda x: x.repeat(count, 0), self._inputs))

    @timer("inference")
    def __call__(self, minds: Flat, timestep: TimeStep, noise: np.ndarray, indices: range) -> tuple[Flat, Records]:
        """The decisions of the environments numbered `indices`, and all that is needed to make them again: [B, ...]."""
        minds, made = self._run(minds, timestep.history, timestep.view, timestep.start, noise)
        record = {name: x.numpy() for name, x in made.items()}
        for name, stream in self._streams.items():
            _refuse_wild(stream, record[WINDOW + name], indices)
        return minds, record | {
            "account": timestep.view.account,
            "forced": timestep.view.forced,
            "start": timestep.start,
        }

    def _run(self, minds: Flat, history: np.ndarray | None, view: View, start: np.ndarray, noise: np.ndarray) -> Nest:
        if history is not None:
            minds = self._compiled_catch_up(minds, history, start)
        return self._compiled_step(minds, _pack(np, (view, start, noise), len(start)))

    def _new_minds(self, assets: int) -> Minds:
        def track(stream: Stream) -> Track:
            state, row = stream.features.initial_state(assets), tf.ones([assets, 1, len(self._picks)], tf.float64)
            return Track(state, tf.repeat(stream.cache_step(row, state)[0], stream.context + 1, axis=1))

        policy = self._policy
        memory = tf.zeros([1, assets, policy.recurrent_size])
        last_action = tf.fill([1, policy.action_size or assets], policy.head.no_action)
        return Minds({name: track(stream) for name, stream in self._streams.items()}, memory, last_action)

    def _catch_up(self, packed: Flat, history: tf.Tensor, start: tf.Tensor) -> Flat:
        """Where an episode starts, the streams first run over the rows that came before it."""
        minds = _unpack(packed, self._fresh)
        caught_up = minds._replace(tracks=self._follow(minds.tracks, history, start))
        return restart(tnp, start, _pack(tnp, caught_up, start.shape[0]), packed)

    def _follow(self, tracks: dict[str, Track], rows: tf.Tensor, afresh: tf.Tensor) -> dict[str, Track]:
        """A stream that starts `afresh` fills its window with copies of its first row."""
        x, afresh = fold(tf.gather(rows, self._picks, axis=-1)), tf.repeat(afresh, rows.shape[1])

        def follow(stream: Stream, track: Track) -> Track:
            state = restart(tnp, afresh, stream.features.initial_state(x.shape[0]), track.state)
            cached, state = stream.cache_step(x, state)
            window = tf.concat([restart(tnp, afresh, cached[:, :1], track.window), cached], axis=1)
            return Track(state, window[:, -stream.context - 1 :])

        return {name: follow(stream, tracks[name]) for name, stream in self._streams.items()}

    def _step(self, packed: Flat, inputs: Flat) -> tuple[Flat, Nest]:
        minds, (view, start, noise) = _unpack(packed, self._fresh), _unpack(inputs, self._inputs)
        policy, no_action = self._policy, self._policy.head.no_action
        tracks = self._follow(minds.tracks, view.rows, start & (self._history is None))
        windows = {name: unfold(track.window, view.rows.shape[1]) for name, track in tracks.items()}
        last_action = tf.where(start[:, None], no_action, minds.last_action)
        observations = AccountObservation(*(x[:, None] for x in (view.account, last_action, start, view.forced)))
        seen = StoredObservations(windows, observations, minds.memory)
        decisions, memory = policy.unroll(seen.encodings(policy), observations, minds.memory)
        decision = tf.nest.map_structure(lambda x: x[:, 0], decisions)
        action = decision.choose(noise)
        record = {"action": action, "log_prob": decision.log_prob(action), "value": decision.value}
        record |= {"memory": minds.memory, "last_action": last_action} | {WINDOW + k: x for k, x in windows.items()}
        kept = tf.where(view.forced, tf.where(view.in_hours, last_action, no_action), action)
        return _pack(tnp, Minds(tracks, memory, kept), start.shape[0]), record


def _pack(xp: ModuleType, nest: Nest, count: int) -> Flat:
    """Calling a compiled function holds the GIL for each argument, which costs more than a small step's sums."""
    rows = [xp.reshape(x, (count, math.prod(x.shape) // count)) for x in tf.nest.flatten(nest)]
    return xp.concatenate([xp.asarray(x, np.float64) for x in rows], axis=1)


def _unpack(packed: Flat, of_one: Nest) -> Nest:
    """`of_one` has the shapes and types for a single environment."""
    examples = tf.nest.flatten(of_one)
    parts = zip(tf.split(packed, [math.prod(x.shape) for x in examples], axis=1), examples, strict=True)
    arrays = [tf.cast(tf.reshape(part, [packed.shape[0] * x.shape[0], *x.shape[1:]]), x.dtype) for part, x in parts]
    return tf.nest.pack_sequence_as(of_one, arrays)


def _refuse_wild(stream: Stream, windows: np.ndarray, indices: range) -> None:
    if not (tame := np.abs(windows) < LARGEST_FEATURE).all():
        where = tuple(np.argwhere(~tame)[0])
        what = "A feature" if stream.features.lead_in else f"The feature {stream.features.channel_names[where[-1]]!r}"
        raise DataError(
            f"{what} is {windows[where]:.3g} in environment {indices[where[0]]}, but a network needs finite values of "
            "a modest size. Check the observations, or fill and bound it, as in clip(ffill(...), -10, 10)."
        )
