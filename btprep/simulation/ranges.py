"""Records the range that each feature has in training, so that a trader can notice drift."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import tensorflow as tf

from btprep.data.instruments import Instruments
from btprep.data.schema import MEMBER, DataSchema
from btprep.errors import DataError
from btprep.market import Market
from btprep.market.orders import is_forced
from btprep.simulation.cache import FeatureCache
from btprep.strategies.strategy import Input, StrategyProtocol

ROWS = 65_536  # of features at a time


def watched_inputs(strategy: StrategyProtocol) -> dict[str, Input]:
    """Return the features that the user wrote. Any inside a model become inputs, so that a step outputs them."""
    return {
        name if each.explained is each.features else f"{name}, as written": Input(each.explained)
        for name, each in strategy.inputs.items()
        if each.explained
    }


def range_names(inputs: Mapping[str, Input]) -> list[str]:
    """Name each channel as `DataSchema.ranges` does: after its member of an ensemble, if it belongs to one."""
    return [
        "".join(MEMBER.findall(name)) + channel
        for name, each in inputs.items()
        for channel in each.features.channel_names
    ]


def pooled_schema(own: DataSchema | None, members: Sequence[DataSchema | None]) -> DataSchema | None:
    """Return an ensemble's schema, or else its first member's, with the ranges that each member had in training."""
    if not (schema := own or next(filter(None, members), None)):
        return None
    ranges = {f"member {n}, {name}": x for n, each in enumerate(members) if each for name, x in each.ranges.items()}
    return schema.model_copy(update={"ranges": dict(own.ranges if own else {}) | ranges})


class _Watched(StrategyProtocol):
    """A strategy that has only another's watched features, which is all that a `FeatureCache` needs."""

    def __init__(self, strategy: StrategyProtocol) -> None:
        self.inputs = watched_inputs(strategy)


def with_ranges(
    schema: DataSchema,
    earlier: DataSchema | None,
    strategy: StrategyProtocol,
    market: Market,
    bars: Instruments,
    cache: FeatureCache | None = None,
) -> DataSchema:
    """Return the schema with each feature's range: over the `bars` where a position is chosen, and any `earlier`.

    `cache` is the policy's cache of those bars, if there is one already.
    """
    ranges = dict(earlier.ranges if earlier else {})
    with suppress(DataError):  # an environment may add columns that its bars lack, and such a policy cannot go live
        for name, values in _channels(_Watched(strategy), market, bars, cache):  # type: ignore[abstract]
            ends = [values.min(), values.max(), *ranges.get(name, ())]
            ranges[name] = float(min(ends)), float(max(ends))
    return schema.model_copy(update={"ranges": {name: x for name, x in ranges.items() if np.isfinite(x).all()}})


def _channels(
    watched: StrategyProtocol, market: Market, bars: Instruments, cache: FeatureCache | None
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each channel's name and values, some rows at a time."""
    if not (bars and watched.inputs):
        return
    cache = cache.seen_by(watched) if cache else FeatureCache(watched, bars, market)
    for rows in (span[at : at + ROWS] for span in cache.data.spans for at in range(0, len(span), ROWS)):
        first = np.array([rows.start])
        choosing = ~is_forced(market, cache.bars(first, len(rows)))[0].T  # [P, N]
        for name, segment in cache.segments(first, len(rows)).items() if choosing.any() else ():
            each = watched.inputs[name]
            values = each.finish(tf.constant(segment[0])).numpy()[choosing]
            yield from zip(range_names({name: each}), values.T, strict=True)
