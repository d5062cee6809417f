"""`SparsePolicy`, the small policy that `Direct` picks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import keras

from btprep.data.instruments import Instruments
from btprep.encoders.series import LastBar
from btprep.errors import ConfigError
from btprep.market import Market
from btprep.strategies.policies.default_features import default_features
from btprep.strategies.policies.heads import HeadKind
from btprep.strategies.policies.policy import Policy
from btprep.strategies.policies.settings import StreamSettings
from btprep.strategies.policies.streams import Encoder, Stream
from btprep.strategies.policies.terms import InteractionCell, SparseCell, Terms


@keras.saving.register_keras_serializable(package="btprep")
class SparsePolicy(Policy):
    """A `Policy` for faint edges: a weighted sum of simple terms, most of whose weights stay at 0.

    The terms are its features, their pairs and their tails, and windows of any clock among them. It has no memory,
    and by default no view of the account. It is what `Direct` trains unless given another.

    Args:
        features: expressions over the bars' columns. By default they are made from the first bars that it meets:
            moves over many horizons, volatility, candles, the clock, every other column that varies, and the moves
            of any instrument that leads.
        encoder: any Keras layer from `[B, W, C]` to `[B, D]`. By default it sees the last bar's features alone.
        extra: more expressions, to add to the default features.
        **settings: the other arguments of `Policy`.

    Example:
        bp.Agent(bp.SparsePolicy(["volscale(returns(close, [1, 5, 20]), 60)"]), algorithm=bp.Direct())
    """

    def __init__(
        self,
        features: Sequence[str] | None = None,
        encoder: Encoder = None,
        *,
        extra: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        if encoder is None and not settings.keys() & {"streams", "window"}:
            encoder = "none"
        settings["account"] = settings.get("account") or ()
        super().__init__(features, encoder, **settings)
        self._extra = StreamSettings(features=extra).features if len(extra) else ()
        if self._extra and not self._default_streams():
            raise ConfigError("extra adds to the default features, but the policy has its own. List them all there.")

    def make_cells(self, units: Sequence[int], encoding_width: int) -> Sequence[keras.Layer]:
        first, *others = self.streams.values()
        plain = isinstance(first, Stream) and isinstance(first.encoder, LastBar) and first.preprocessor is None
        if self.risk_expression and plain and not others and not first.features.trainable_weights:
            return [SparseCell(Terms(first.features.channel_names))]
        return [InteractionCell()]  # what it is given changes as it learns, so there is no fixed set of terms

    def _choose_for_head(self, market: Market, bars: Instruments, head: HeadKind) -> None:
        self.from_bars = replace(self.from_bars, extra=self._extra)
        for stream in self._default_streams().values():
            stream.expressions = tuple(dict.fromkeys([*default_features(market, bars), *self._extra]))

    def _copy_without_defaults(self) -> Self:
        copy = super()._copy_without_defaults()
        copy._extra = tuple(self.from_bars.extra)
        return copy

    def _settings_to_save(self) -> dict[str, Any]:
        waiting = self._extra and self._default_streams()  # afterwards they are among the stream's features
        return super()._settings_to_save() | ({"extra": list(self._extra)} if waiting else {})
