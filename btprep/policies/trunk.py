"""A trunk is named streams and a core. A policy has one, or one each for its actor and its critic."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from btprep.policies.account_streams import AccountStream
from btprep.policies.core import Core
from btprep.policies.streams import Stream


class Trunk(keras.layers.Layer):
    """Arrays are time-first here, with assets folded into B."""

    def __init__(self, streams: Mapping[str, Stream | AccountStream], core: Core, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.streams, self.core = dict(streams), core
        self.built = True

    @property
    def memory_size(self) -> int:
        return sum(self._memory_sizes)

    def unroll(
        self,
        encodings: Mapping[str, tf.Tensor],
        seen: tf.Tensor,
        join: Callable[[tf.Tensor], tf.Tensor],
        memory: tf.Tensor,
        keep: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The core's outputs and the next memory. `join` adds the situation to the streams' encodings."""
        memories, core_memory = self.split(memory)
        encodings = dict(encodings)
        for name in memories:
            encodings[name], memories[name] = self.streams[name].unroll(seen, memories[name], keep)
        xs = join(tf.concat([encodings[name] for name in self.streams], axis=-1))
        with tf.name_scope("core"):
            outputs, core_memory = self.core.unroll(xs, core_memory, keep)
        return outputs, tf.concat([*memories.values(), core_memory], axis=-1)

    def split(self, memory: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """The memory of each account stream, and the core's."""
        *of_streams, of_core = tf.split(memory, self._memory_sizes, axis=-1)
        return dict(zip(self._account_names, of_streams, strict=True)), of_core

    @property
    def _account_names(self) -> list[str]:
        return [name for name, stream in self.streams.items() if isinstance(stream, AccountStream)]

    @property
    def _memory_sizes(self) -> list[int]:
        return [*(self.streams[name].memory_size for name in self._account_names), self.core.memory_size]
