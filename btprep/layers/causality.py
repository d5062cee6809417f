"""Finds out by experiment whether a layer looks ahead."""

from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from btprep.errors import ConfigError
from btprep.layers.base import TIME, CausalLayer

SPIKE = 1e3
CONDITION, EXPONENT = "<condition>", "<exponent>"  # placeholder columns, for operands that are not prices
_EXAMPLES = {"condition": CONDITION, "enter": CONDITION, "exit": CONDITION, "group": CONDITION, "exponent": EXPONENT}


def example_input(columns: Sequence[str], rows: int) -> np.ndarray:
    """Make two series of plausible daily bars, `[2, rows, len(columns)]`. An unknown column is a random price."""
    rng = np.random.default_rng(0)

    def walk() -> np.ndarray:
        return 100 * np.exp(np.cumsum(rng.normal(0, 0.01, (2, rows)), axis=1))

    close = walk()
    open_ = close * np.exp(rng.normal(0, 0.01, close.shape))
    known = {
        "open": open_,
        "high": np.maximum(open_, close) * rng.uniform(1, 1.01, close.shape),
        "low": np.minimum(open_, close) * rng.uniform(0.99, 1, close.shape),
        "close": close,
        "volume": rng.lognormal(7, 1, close.shape),
        TIME: 1.6e9 + np.cumsum(rng.uniform(1, 2, close.shape) * 86_400, axis=1).round(),
    }
    drawn = {CONDITION: lambda: 1.0 * (rng.random(close.shape) < 0.2), EXPONENT: lambda: np.log(walk() / 100)}
    return np.stack([known[name] if name in known else drawn.get(name, walk)() for name in columns], axis=2)


def input_columns(layer: keras.Layer) -> list[str]:
    """Return a name for each channel that the layer takes, or "" where any series will do."""
    if not isinstance(layer, CausalLayer):
        shape = (layer.get_build_config() or {}).get("input_shape") or getattr(layer, "input_shape", None)
        return [""] * (shape[-1] if shape else 2)
    each = layer._width // layer.arity if layer.built else 2
    operands = layer._operands if len(layer._operands) == layer.arity else [""] * layer.arity
    return list(layer.columns) or [_EXAMPLES.get(name, "") for name in operands for _ in range(each)]


def disturbances(x: np.ndarray, row: int, columns: Sequence[str]) -> dict[str, np.ndarray]:
    """Return copies of x that are changed from `row` on, by a description of the change. The time is unchanged."""
    values = np.array([name != TIME for name in columns])
    later, first = np.arange(x.shape[1])[:, None] >= row, np.arange(x.shape[1])[:, None] == row
    return {
        "flat prices": np.where(later & values, 0.1, x),
        "a spike": np.where(first & values, x * SPIKE, x),
        "a NaN": np.where(first & values, np.nan, x),
    }


def look_ahead(run: Callable[[np.ndarray], np.ndarray], x: np.ndarray, columns: Sequence[str]) -> str | None:
    """Describe how an output of `run` depends on a later row, or return None if none does."""
    whole = run(x)
    for row in sorted({1, x.shape[1] // 2, x.shape[1] - 7, x.shape[1] - 1} & set(range(1, x.shape[1]))):
        changes = {f"row {row} gets {name}": other for name, other in disturbances(x, row, columns).items()}
        changes[f"the input stops before row {row}"] = x[:, :row]
        for change, other in changes.items():
            differs = ~agree(run(other)[:, :row], whole[:, :row], whole)
            if differs.any():
                return f"row {np.argwhere(differs)[-1, 1]} of its output changes when {change}"
    return None


def agree(a: np.ndarray, b: np.ndarray, whole: np.ndarray, tolerance: float = 1e-9) -> np.ndarray:
    """Return where two outputs are equal, to `tolerance` times each channel's range in `whole`, or to rounding."""
    finite = np.where(np.isfinite(whole), whole, 0 if np.isnan(whole).all() else np.nanmedian(whole))
    least = 0 if whole.dtype == np.float64 else 1  # a float32 network rounds at unit scale even if its output is small
    rounding = 100 * np.finfo(whole.dtype).eps * np.maximum(np.abs(finite).max(axis=(0, 1)), least)
    return np.isclose(a, b, rtol=0, atol=tolerance * np.ptp(finite, axis=(0, 1)) + rounding, equal_nan=True)


def refuse_look_ahead(layer: CausalLayer) -> None:
    """Raise a ConfigError if, on made-up bars, an output of the layer depends on a later bar."""

    def run(x: np.ndarray) -> np.ndarray:
        return np.asarray(layer.step(tf.constant(x, layer.compute_dtype), layer.initial_state(len(x)))[0])

    columns = input_columns(layer)
    if fault := look_ahead(run, example_input(columns, 2 * layer.warmup + 64), columns):
        raise ConfigError(f"{type(layer).__name__} looks ahead: {fault}. A row may depend on earlier rows only.")
