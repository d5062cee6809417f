"""`CausalLayer`, the base class of preprocessing layers, and the registry of their names in feature expressions."""

import contextlib
import functools
import inspect
import keyword
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from importlib.metadata import entry_points
from typing import Any, NamedTuple, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from btprep.errors import ConfigError, DataError, suggest
from btprep.layers.maths.guards import rounded
from btprep.layers.maths.shapes import Size, size

State = Any  # tensors in nested tuples, each with the batch axis first
Step: TypeAlias = tuple[tf.Tensor, State]
Layer = TypeVar("Layer", bound="CausalLayer")
Kind = TypeVar("Kind", bound=type["CausalLayer"])

TIME = "time"  # the column that holds each bar's start, in epoch seconds
POSITIVE = "positive values (diff, returns and signed_log take any)"
COLUMN_FUNCTION = "col"
BUILTIN_PREFIX = "_"  # `_ema` is always btprep's own `ema`
ENTRY_POINTS = "btprep.layers"  # the group under which installed packages offer layers

FUNCTIONS: dict[str, type["CausalLayer"]] = {}  # by their names in expressions
STOCK: dict[str, type["CausalLayer"]] = {}  # btprep's own, even where a user's layer has taken the name

_as_saved: ContextVar[tuple[Collection[str], bool]] = ContextVar("as_saved", default=((), False))


class Channel(NamedTuple):
    """Where one channel of a layer's output comes from."""

    sources: tuple[int, ...]  # channels of the input
    warmup: int
    period: int | None = None
    part: str | None = None


class CausalLayer(keras.layers.Layer):
    """The base of layers over bars, `[B, N, C] -> [B, N, C']`, in which no output depends on a later bar.

    A subclass writes `step`, and `initial_state` if it remembers anything. It keeps each argument of its constructor
    in an attribute of the same name, and that is all that saving needs.
    """

    columns: Sequence[str] = ()
    """The columns of the bars that make up the input, in order. Without any, the layer takes any series."""

    arity = 1
    """How many series the layer combines. Each fills an equal part of the input's channels."""

    parts: Sequence[str] = ()
    """The names of its results, if it has several for each series."""

    _needs = ""  # what the input must be, for a layer that is not defined on every finite one
    _operands: Sequence[str] = ()  # what its series are called, in error messages and to choose example inputs
    _optional = ""  # an argument that is True if an expression gives the last of `_operands`, which it need not
    _hides_blanks = False  # whether its output may be finite where an input is not
    _is_channelwise = False  # whether each series is treated alike and independently, so calls can be batched

    def __init__(self, **kwargs: Any) -> None:
        # Whatever the global policy: float32 cannot tell 100000.00 from 100000.003.
        kwargs["dtype"] = kwargs.get("dtype") or "float64"
        super().__init__(autocast=False, **kwargs)
        self._input_warmups: Sequence[int] = (0,)

    @property
    def warmup(self) -> int:
        """The leading rows that are computed from fewer bars than asked for. They are finite."""
        return 0

    @property
    def lookback(self) -> float:
        """The rows after which a pass over a segment equals a full pass, to 1e-7. `math.inf` if it never does."""
        return self.warmup

    def initial_state(self, batch_size: Size) -> State:
        """Make the state before the first bar. The layer must be built.

        Args:
            batch_size: B, the count of series.

        Returns:
            Tensors in nested tuples, each with the batch axis first.
        """
        return ()

    def step(self, x: tf.Tensor, state: State) -> Step:
        """Advance by any number of bars. Bar by bar, it gives the same as one pass.

        Args:
            x: the new bars, `[B, N, C]`.
            state: from `initial_state`, or from the last step.

        Returns:
            Their outputs `[B, N, C']`, and the new state.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(x, state).")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, self.compute_dtype)
        y, _ = self.step(rounded(x), self.initial_state(size(x, 0)))
        if self._needs and tf.executing_eagerly() and np.isfinite(x).all() and not np.isfinite(y).all():
            batch, row, _ = np.argwhere(~np.isfinite(y))[0]
            found = np.asarray(x)[batch, row].tolist()
            raise DataError(f"{type(self).__name__} needs {self._needs}, but row {row} of its input is {found}.")
        return y

    def build(self, input_shape: Sequence[int | None]) -> None:
        if len(input_shape) != 3 or not isinstance(input_shape[2], int):
            raise ConfigError(
                f"{type(self).__name__} takes [batch, bars, channels], but its input has shape {tuple(input_shape)}. "
                "Pass a single series as series[None, :, None]."
            )
        self._check_width(input_shape[2])
        self._width = input_shape[2]
        self.input_spec = keras.InputSpec(ndim=3, axes={2: self._width})

    def compute_output_shape(self, input_shape: Sequence[Any]) -> tuple[int | None, ...]:
        return (*input_shape[:2], len(self._channels(input_shape[2])))

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        for name in constructor(type(self)).parameters:
            if not hasattr(self, name):
                raise ConfigError(f"{type(self).__name__} cannot be saved. Set self.{name} = {name} in its __init__.")
            value = getattr(self, name)
            config[name] = list(value) if isinstance(value, list | tuple) else value
        return config

    @property
    def _constructor_arguments(self) -> dict[str, Any]:
        """The constructor's arguments, apart from those that go to Keras."""
        return {name: getattr(self, name) for name in constructor(type(self)).parameters}

    @property
    def _learns(self) -> bool:
        return bool(self.trainable_weights)

    def _channels(self, width: int) -> list[Channel]:
        """Describe the output's channels, for an input of `width` channels."""
        return [Channel(sources, self.warmup, None, part) for sources in self._groups(width) for part in self._parts]

    def _groups(self, width: int) -> list[tuple[int, ...]]:
        """List the sets of input channels that are combined into one output."""
        count = width // (len(self.columns) or self.arity)
        return [tuple(range(first, width, count)) for first in range(count)]

    @property
    def _parts(self) -> Sequence[str | None]:
        return self.parts or [None]

    def _state_of_period(self, state: State, index: int) -> State:
        """Pick out the state that the layer would have with only the period at this index."""
        return state

    def _check_width(self, width: int) -> None:
        owner = type(self).__name__
        if self.columns and width != len(self.columns):
            raise ConfigError(f"{owner} takes the channels {', '.join(self.columns)}, but its input has {width}.")
        if width % self.arity or not width:
            raise ConfigError(f"{owner} takes {self.arity} series of equal width, but its input has {width} channels.")

    def _zeros(self, batch_size: Size, rows: int = 1, width: int | None = None) -> tf.Tensor:
        """Return zeros for a piece of state, as wide as the input by default."""
        if not self.built:
            raise ConfigError(f"{type(self).__name__} has no state yet. Call it, or build((None, None, channels)).")
        return tf.zeros([batch_size, rows, width or self._width], self.compute_dtype)


def stateful(step: Callable[[Layer, tf.Tensor, State], Step]) -> Callable[[Layer, tf.Tensor, State], Step]:
    """Decorate a `step` that keeps its last row, so that it accepts an empty chunk and arrays of any dtype."""

    @functools.wraps(step)
    def guarded(layer: Layer, x: tf.Tensor, state: State) -> Step:
        x = tf.cast(x, layer.compute_dtype)
        if x.shape[1] == 0:
            return tf.zeros([size(x, 0), 0, layer.compute_output_shape(x.shape)[2]], x.dtype), state
        return step(layer, x, state)

    return guarded


def constructor(kind: type[CausalLayer]) -> inspect.Signature:
    """Return the signature of a layer's own arguments, without those that go to Keras."""
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return inspect.Signature([each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)])


def register(name: str) -> Callable[[Kind], Kind]:
    """Give a layer of your own a name in feature expressions, and let Keras load it.

    If btprep has a function of that name, yours takes its place, and `_name` still means btprep's.

    Args:
        name: the function's name in an expression.

    Returns:
        A decorator for a subclass of `Rolling` or `CausalLayer`.
    """
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise ConfigError(f'{name!r} cannot be the name of a function. Write, for example, @register("momentum").')
    if name == COLUMN_FUNCTION or (name.startswith(BUILTIN_PREFIX) and name[1:] in STOCK):
        raise ConfigError(f"{name!r} is part of the syntax of expressions. Choose another name.")

    def decorate(kind: Kind) -> Kind:
        if not isinstance(kind, type) or not issubclass(kind, CausalLayer):
            raise ConfigError(f"Only a subclass of Rolling or CausalLayer can be registered, and {kind!r} is neither.")
        if keras.saving.get_registered_name(kind) == kind.__name__:
            keras.saving.register_keras_serializable("btprep" if is_stock(kind) else "Custom")(kind)
        if is_stock(kind) and kind not in STOCK.values():
            STOCK[name] = kind
        FUNCTIONS[name] = kind
        return kind

    return decorate


def find(name: str) -> type[CausalLayer]:
    """Return the layer that a name means: a user's registered one, or else an installed package's, or else btprep's."""
    builtin, others_are_own = _as_saved.get()
    if name.startswith(BUILTIN_PREFIX) and name[1:] in STOCK:
        return STOCK[name[1:]]
    if name in builtin and name in STOCK:
        return STOCK[name]
    if FUNCTIONS.get(name) is STOCK.get(name) and name in _offered(tuple(sys.path)):
        for offer in entry_points(group=ENTRY_POINTS, name=name):
            register(name)(offer.load())
    if name not in FUNCTIONS:
        raise ConfigError(
            f"There is no function {name!r}. {suggest(name, [*FUNCTIONS, COLUMN_FUNCTION])} "
            "If it is a layer of your own, import the code that registers it first."
        )
    if others_are_own and FUNCTIONS[name] is STOCK.get(name):
        raise ConfigError(
            f"It was saved with a layer of your own called {name!r}, not with btprep's function of that name. "
            "Import the code that registers it first."
        )
    return FUNCTIONS[name]


@contextlib.contextmanager
def as_saved(builtin: Collection[str], *, others_are_own: bool = True) -> Iterator[None]:
    """Read expressions as when they were saved, with the names in `builtin` meaning btprep's own layers."""
    token = _as_saved.set((builtin, others_are_own))
    try:
        yield
    finally:
        _as_saved.reset(token)


@functools.cache
def _offered(path: tuple[str, ...]) -> set[str]:
    """Return the names that installed packages offer. The search is slow, so it is cached for each `sys.path`."""
    return {offer.name for offer in entry_points(group=ENTRY_POINTS)}


def is_stock(kind: type) -> bool:
    """Return whether a class is btprep's own, rather than a user's."""
    return kind.__module__.startswith("btprep.")
