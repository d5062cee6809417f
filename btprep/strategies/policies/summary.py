"""A policy's stages as a table."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import rich.console
import rich.table
import rich.text

from btprep.strategies.policies.across_assets import CategoryStream
from btprep.strategies.policies.core import Trunk
from btprep.strategies.policies.heads import Head
from btprep.strategies.policies.scores import LinearPath
from btprep.strategies.policies.streams import AccountStream, Stream


class Stage(NamedTuple):
    """One row of the table."""

    name: str
    layer: keras.Layer
    width: int
    warmup: int | str
    runs: str


def summarise(policy: keras.Model, trunks: Sequence[Trunk], head: Head) -> None:
    """Print the table of a built `Policy` that has these parts."""
    caption = (
        f"{_count(policy):,} trainable weights. The first decision needs {policy.warmup:,} earlier bars. "
        f"{'Compiled with' if policy.xla else 'Runs without'} XLA."
    )
    table = rich.table.Table("stage", "layer", "output", "weights", "warm-up", "runs", caption=caption, box=None)
    seen: set[int] = set()
    for stage in _stages(trunks, head):
        weights = "shared" if id(stage.layer) in seen else f"{_count(stage.layer):,}"
        seen.add(id(stage.layer))
        cells = stage.name, type(stage.layer).__name__, f"[B, T, {stage.width}]", weights, stage.warmup, stage.runs
        table.add_row(*(rich.text.Text(str(cell)) for cell in cells))
    rich.console.Console(force_jupyter=False, width=120).print(table)


def _stages(trunks: Sequence[Trunk], head: Head) -> Iterator[Stage]:
    for trunk in trunks:
        for name, stream in trunk.streams.items():
            yield from _stages_of(name, stream)
        for cell, width, sizes in zip(trunk.core.cells, trunk.core.widths[1:], trunk.core.state_sizes, strict=True):
            yield Stage(f"{trunk.name} core", cell, width, "", "step by step" if sizes else "all steps at once")
        if trunk.cross_asset is not None:
            name = f"{trunk.name} across assets"
            yield Stage(name, trunk.cross_asset, trunk.cross_asset_width, "", "all steps at once")
        if trunk.score is not None:
            yield Stage(f"{trunk.name} score", trunk.score, 1, "", "step by step")
    yield Stage("head", head, head.width, "", "all steps at once")


def _stages_of(name: str, stream: Stream | AccountStream) -> Iterator[Stage]:
    if isinstance(stream, AccountStream):
        yield Stage(f"{name} encoder", stream.encoder, stream.width, 0, "per window, inside the loop")
        return
    if isinstance(stream, CategoryStream):
        yield Stage(name, stream, stream.width, 0, "all steps at once")
        return
    features, along = stream.features, "fast path: along the series"
    cached = along if features.lead_in else "fast path: once, then cached"
    yield Stage(f"{name} features", features, len(features.channel_names), features.warmup, cached)
    if isinstance(stream, LinearPath):
        yield Stage(name, stream.cell, 1, 0, "all steps at once")
        return
    if stream.preprocessor is not None:
        yield Stage(f"{name} preprocessor", stream.preprocessor, stream.channels, stream.plan.lookback, along)
    runs = along if stream.plan.along_series else "per window"
    yield Stage(f"{name} encoder", stream.encoder, stream.encoder_width, stream.window - 1, runs)
    if stream.plan.skip:
        yield Stage(f"{name} skip connection", keras.layers.Concatenate(), stream.width, "", along)


def _count(layer: keras.Layer) -> int:
    return sum(math.prod(weight.shape) for weight in layer.trainable_weights)
