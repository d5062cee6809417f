"""A policy's step for environments that are stepped in Python: features, encoders, core and head in one call."""

from typing import NamedTuple

import numpy as np
import optree
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import Compiled, to_numpy
from btprep._runtime.graphs import Nest, fold, take, tree_where, unfold
from btprep._runtime.packing import Packing
from btprep.errors import DataError
from btprep.layers.base import TIME
from btprep.learning.batches import WINDOW, Records, records_of
from btprep.learning.workers.spaces import EnvObservation, Spaces
from btprep.learning.workers.vector_env import TimeStep
from btprep.strategies.parts import is_btprep
from btprep.strategies.policies.acting import LAST_ACTION, RECURRENT_STATE, initial_policy_state, select_action
from btprep.strategies.policies.policy import AccountObservation, Policy
from btprep.strategies.policies.streams import LARGEST_FEATURE, Stream
from btprep.strategies.strategy import State
from btprep.timers import timer


class StreamState(NamedTuple):
    """The state of one stream. Assets are folded into the batch axis."""

    features: Nest
    window: tf.Tensor  # [B * A, context + 1, K], the latest rows of cached features


class InferenceState(NamedTuple):
    """What the policy carries from step to step in B environments."""

    streams: dict[str, StreamState]
    policy: State


class InferenceInputs(NamedTuple):
    """What B environments give the compiled step, packed into one vector."""

    observation: EnvObservation
    start: np.ndarray
    noise: np.ndarray


class InferenceStep:
    """Decides for `count` environments. The caller keeps their state, as a flat vector, so this is thread-safe."""

    def __init__(self, policy: Policy, spaces: Spaces, count: int) -> None:
        self._policy, self._streams = policy, policy.market_streams()
        # Features always take a time column. Where the environment has none, column 0 stands in and is not read.
        self._columns = [spaces.columns.index(x) if x in spaces.columns else 0 for x in (*policy.columns, TIME)]
        xla = policy.xla and all(is_btprep(stream.features) for stream in self._streams.values())
        self._compiled_step = Compiled(self._step, xla=xla)
        self._compiled_catch_up = Compiled(self._catch_up, xla=False)  # too rare to repay XLA's time
        blanks = [spaces.blank()] * count
        observation, self._history = spaces.view(blanks), spaces.history(blanks)
        fresh = self._initial_state(*observation.rows.shape[:2])
        self.action_size = fresh.policy[LAST_ACTION].shape[1]
        windows = sum(x.window.nbytes for x in fresh.streams.values())
        self.bytes_in_a_record = (fresh.policy[RECURRENT_STATE].nbytes + windows) // count
        shape = policy.head.noise(np.random.default_rng(0), (count, self.action_size)).shape
        self.no_noise = np.zeros(shape, np.float32)  # gives the most likely actions
        self._blank_inputs = InferenceInputs(observation, np.ones(count, bool), self.no_noise)
        self._states, self._inputs = Packing(fresh), Packing(self._blank_inputs)
        self.initial_state = tf.constant(self._states.pack(fresh))

    def compile(self) -> None:
        self._run(self.initial_state, self._history, self._blank_inputs)

    @timer("inference")
    def __call__(
        self, state: tf.Tensor, timestep: TimeStep, noise: np.ndarray, indices: range
    ) -> tuple[tf.Tensor, Records]:
        """Decide in the environments `indices`, and return the next state and the records [B, ...]."""
        state, made = self._run(state, timestep.history, InferenceInputs(timestep.view, timestep.start, noise))
        records = {name: x.numpy() for name, x in made.items()}
        for name, stream in self._streams.items():
            _require_bounded(stream, records[WINDOW + name], indices)
        return state, records

    def _run(self, state: tf.Tensor, history: np.ndarray | None, inputs: InferenceInputs) -> Nest:
        if history is not None:
            state = self._compiled_catch_up(state, history, inputs.start)
        return self._compiled_step(state, self._inputs.pack(inputs))

    def _initial_state(self, count: int, assets: int) -> InferenceState:
        def of_stream(stream: Stream) -> StreamState:
            state, row = stream.features.initial_state(assets), tf.ones([assets, 1, len(self._columns)], tf.float64)
            of_one = StreamState(state, tf.repeat(stream.cache_step(row, state)[0], stream.context + 1, axis=1))
            return optree.tree_map(lambda x: np.concatenate([x] * count), to_numpy(of_one))

        streams = {name: of_stream(stream) for name, stream in self._streams.items()}
        return InferenceState(streams, initial_policy_state(self._policy, count, assets))

    def _catch_up(self, packed: tf.Tensor, history: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
        """Where an episode starts, run the streams over the `history` rows that precede it."""
        state = self._states.unpack(packed)
        caught_up = self._advance(state.streams, history, start)
        streams = tree_where(tnp, tf.repeat(start, history.shape[1]), caught_up, state.streams)
        return self._states.pack(state._replace(streams=streams))

    def _advance(self, streams: dict[str, StreamState], rows: tf.Tensor, reset: tf.Tensor) -> dict[str, StreamState]:
        """Advance the streams over these rows. Where `reset` is true, the window is filled with the first row."""
        x, reset = fold(tf.gather(rows, self._columns, axis=-1)), tf.repeat(reset, rows.shape[1])

        def advance(stream: Stream, before: StreamState) -> StreamState:
            state = tree_where(tnp, reset, stream.features.initial_state(x.shape[0]), before.features)
            cached, state = stream.cache_step(x, state)
            window = tf.concat([tree_where(tnp, reset, cached[:, :1], before.window), cached], axis=1)
            return StreamState(state, window[:, -stream.context - 1 :])

        return {name: advance(stream, streams[name]) for name, stream in self._streams.items()}

    def _step(self, packed: tf.Tensor, inputs: tf.Tensor) -> tuple[tf.Tensor, Nest]:
        before, (shown, start, noise), policy = self._states.unpack(packed), self._inputs.unpack(inputs), self._policy
        streams = self._advance(before.streams, shown.rows, start & (self._history is None))
        windows = {name: unfold(x.window, shown.rows.shape[1]) for name, x in streams.items()}
        last_action = tf.where(start[:, None], policy.head.no_action, before.policy[LAST_ACTION])
        observation = AccountObservation(shown.account, last_action, start, shown.forced)
        encodings, recurrent_state = take(policy.encode(windows), np.s_[:, 0]), before.policy[RECURRENT_STATE]
        after, decided = select_action(policy, encodings, observation, recurrent_state, shown.in_hours, noise)
        records = records_of(decided) | {WINDOW + name: x for name, x in windows.items()}
        return self._states.pack(InferenceState(streams, after)), records


def _require_bounded(stream: Stream, windows: np.ndarray, indices: range) -> None:
    if not (bounded := np.abs(windows) < LARGEST_FEATURE).all():
        where = tuple(np.argwhere(~bounded)[0])
        what = "A feature" if stream.features.lead_in else f"The feature {stream.features.channel_names[where[-1]]!r}"
        raise DataError(
            f"{what} is {windows[where]:.3g} in environment {indices[where[0]]}, but a network needs finite values of "
            "a modest size. Check the observations, or fill and bound it, as in clip(ffill(...), -10, 10)."
        )
