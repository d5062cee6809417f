"""A stream of the account's own history. It depends on what the agent does, so it is encoded inside the loop."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from btprep.encoders import probes
from btprep.graphs import Nest, scan
from btprep.market.series import ACCOUNT_SERIES, AccountSeries
from btprep.policies.parts import clone
from btprep.policies.settings import AccountStreamSettings
from btprep.policies.streams import Plan, WindowStream


@keras.saving.register_keras_serializable(package="btprep")
class AccountStream(WindowStream):
    """A window of the account's `series`, through an encoder. Rows from before the episode began are zero."""

    def __init__(
        self,
        series: Sequence[AccountSeries] = ACCOUNT_SERIES,
        encoder: keras.Layer | None = None,
        *,
        window: int | None = None,
        **kwargs: Any,
    ) -> None:
        settings = AccountStreamSettings(series=series, window=window)
        super().__init__(encoder, settings.window, **kwargs)
        self.series = settings.series
        self.memory_size = self.window * len(self.series)

    def build_for(self, columns: Sequence[str], plan: Plan | None) -> None:
        self._build_encoder(len(self.series))
        if plan is None:
            self._check_encoder()
        self.plan = plan or Plan(xla=self._compiles(self.encoder, probes.noise(self.channels), self.window))
        self.built = True

    def unroll(self, seen: tf.Tensor, memory: tf.Tensor, keep: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The encodings [T, B, D] of `seen` [T, B, K], and the last window, flat, which is the next memory."""

        def shift_in(window: tf.Tensor, row: Nest) -> tuple[tf.Tensor, tf.Tensor]:
            newest, kept = row
            window = tf.concat([window[:, self.channels :] * kept, newest], axis=1)
            return window, window

        memory, windows = scan(shift_in, memory, (pick(seen, self.series), keep))
        encodings = self.encoder(tf.reshape(windows, [-1, self.window, self.channels]), training=False)
        return tf.reshape(tf.cast(encodings, tf.float32), [seen.shape[0], -1, self.width]), memory

    def train_statistics(self, memory: tf.Tensor) -> None:
        self.encoder(tf.reshape(memory, [-1, self.window, self.channels]), training=True)

    def copy(self, clones: dict[int, keras.Layer]) -> "AccountStream":
        return AccountStream(self.series, clone(self.encoder, clones), window=self.window)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "series": list(self.series), "window": self.window, "encoder": self.encoder}


def pick(seen: tf.Tensor, series: Sequence[AccountSeries]) -> tf.Tensor:
    """The named channels of what `market.series.observe` gives."""
    return tf.gather(seen, tf.constant([1 + ACCOUNT_SERIES.index(name) for name in series], tf.int32), axis=-1)
