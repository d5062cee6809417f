"""The parts of a market that users can write: a `Cost` and a `Sizer`. `Impact` is a ready-made cost.

A part's methods are pure functions over an array module `xp`, which is NumPy in an environment and TensorFlow's copy of
NumPy in a compiled loop. Arrays are float64, and their last axis is the account's assets.
"""

import inspect
import re
from collections.abc import Mapping
from numbers import Real
from types import ModuleType
from typing import Any, NoReturn, Self

from pydantic_core import to_jsonable_python

from btprep.errors import ConfigError

Array = Any

CLASS, UNSAVED = "class", "unsaved"  # keys of a part's table, in a config or a saved run


class Part:
    """The base of costs and sizers. A part is saved as the name of its class and the arguments that it was made with.

    Attributes:
        terms: what the part reads, by name. Each is a number, `{symbol: number}`, a column or a feature expression, and
            is then an attribute of the bar.
    """

    terms: Mapping[str, Any] = {}
    name = ""
    """What results call the part. By default it is the name of its class, in snake case."""
    _call: tuple[tuple, dict[str, Any]]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        part = super().__new__(cls)
        object.__setattr__(part, "_call", (arguments, keywords))
        return part

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()

    @property
    def _arguments(self) -> dict[str, Any]:
        names = list(inspect.signature(type(self).__init__).parameters)[1:]
        return dict(zip(names, self._call[0], strict=False)) | self._call[1]

    def __setattr__(self, name: str, value: Any) -> None:
        if "_in_a_market" in vars(self):  # compiled code and saved arguments would miss the change
            raise ConfigError(f"{self!r:.200} belongs to a market, so its {name} cannot change. Make a new one.")
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        """Compare by arguments and state. Equal parts reuse compiled code, so incomparable arguments are unequal."""
        comparable = type(self) is type(other) and not _has_unsaved(table_of(self))
        return self is other or (comparable and table_of(self) == table_of(other) and _state(self) == _state(other))

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in self._arguments.items())})"


class Cost(Part):
    """Something that an account pays. Subclass it, write either method or both, and pass it as `Market(costs=[...])`.

    Amounts are in the account's money, with one for each asset. A negative amount is income.

    Example:
        class StampDuty(bp.Cost):
            def on_fill(self, xp, fill, bar):
                return 0.005 * bar.value(xp.maximum(fill.size, 0.0), fill.price)

        bp.Market(costs=[StampDuty()])
    """

    def on_fill(self, xp: ModuleType, fill: Any, bar: Any) -> Array | None:
        """Work out what a fill costs. Only the assets that traded are charged.

        Args:
            xp: the array module to compute with.
            fill: its `size` in units, which is negative for a sale, and its `price`.
            bar: the bar of the fill. It has `open`, `high`, `low`, `close` and `volume`, the market's terms such as
                `multiplier` and `fx`, this part's `terms`, and `value(units, price)` for an amount of money.

        Returns:
            The amounts, or None if this cost does not fall on fills.
        """
        return None

    def on_hold(self, xp: ModuleType, account: Any, bar: Any) -> Array | None:
        """Work out what it costs to carry positions into a bar.

        Args:
            xp: the array module to compute with.
            account: as it stood at the last close, with the `size` and `entry` price of each asset, and its `equity`.
            bar: as for `on_fill`. `bar.days` counts the calendar days since the asset's last bar.

        Returns:
            The amounts, or None if this cost does not fall on holdings.
        """
        return None


class Sizer(Part):
    """A rule that changes the weights that a strategy asks for. Subclass it, and pass it as `Market(sizing=[...])`.

    Example:
        class HalveShorts(bp.Sizer):
            def __call__(self, xp, weights, account, bar):
                return xp.where(weights < 0, weights / 2, weights)

        bp.Market(sizing=[HalveShorts()])
    """

    def __call__(self, xp: ModuleType, weights: Array, account: Any, bar: Any) -> Array:
        """Size the positions at a close.

        Args:
            xp: the array module to compute with.
            weights: the fraction of equity that is asked for in each asset, along the last axis. Negative is short.
            account: as it stands at this close, with the `size` of each asset, and its `equity` and `peak`.
            bar: as for `Cost.on_fill`. Where `bar.choosing` is false, the weight stands whatever is returned.

        Returns:
            The weights to hold, in the same shape.
        """
        raise NotImplementedError(f"{type(self).__name__} must define __call__(xp, weights, account, bar).")


class Impact(Cost):
    """The square-root law of market impact: a fill pays `coefficient * volatility * sqrt(units / volume)` of its value.

    The volatility is that of one bar's return, over about the last 20 bars, and no position is taken before those. A
    fill on a bar with no volume counts as all of the volume.

    Args:
        coefficient: the fraction of a bar's volatility that it costs to trade the whole of its volume.

    Example:
        bp.Market(cash=1e7, costs=[bp.Impact(0.1)])
    """

    terms: Mapping[str, Any] = {"bar_volatility": "_ema(_returns(close) ** 2, 20) ** 0.5"}

    def __init__(self, coefficient: float = 0.1) -> None:
        if not isinstance(coefficient, Real) or not 0 <= coefficient <= 100:
            raise ConfigError(f"Impact's coefficient is {coefficient!r}, but must be a number from 0 to 100. Try 0.1.")
        self.coefficient: float = float(coefficient)

    def on_fill(self, xp: ModuleType, fill: Any, bar: Any) -> Array:
        units, traded = abs(fill.size), bar.volume > 0
        # units ** 1.5 has a gradient at 0, which units * sqrt(units) lacks.
        weighted = xp.where(traded, units**1.5 / xp.sqrt(xp.where(traded, bar.volume, xp.ones_like(units))), units)
        return self.coefficient * bar.bar_volatility * bar.value(weighted, fill.price)


class MissingPart(Cost, Sizer):
    """A stand-in for a saved part whose code was not given. Its results can be read, but trading raises."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self.table = dict(table)

    def _refuse(self, *_: object) -> NoReturn:
        name = self.table[CLASS]
        raise ConfigError(
            f"The market has the part {name}, and no code is taken from a run or a config. Pass its class, or the part "
            f"itself, as btprep.load(path, custom_objects={{{name!r}: ...}}), or give the command its file with --code."
        )

    on_fill = on_hold = __call__ = _refuse  # type: ignore[assignment]


def table_of(part: Any) -> dict[str, Any]:
    """Describe a part in JSON's types. An argument that JSON cannot hold is marked as unsaved."""
    if isinstance(part, MissingPart):
        return part.table
    return {CLASS: type(part).__name__, **_jsonable(part._arguments)}


def freeze_part(part: Any) -> Any:
    """Check that a cost or a sizer does something, and keep it from changing from now on."""
    kind = type(part)
    if isinstance(part, Cost) and (kind.on_fill, kind.on_hold) == (Cost.on_fill, Cost.on_hold):
        raise ConfigError(f"{kind.__name__} would cost nothing. Define on_fill(xp, fill, bar) or on_hold.")
    if isinstance(part, Part):
        vars(part)["_in_a_market"] = True
    return part


def part_from_table(table: Any, code: Mapping[str, Any]) -> Any:
    """Build the part that a table describes, from btprep's classes or the user's `code`. A part passes through."""
    if not isinstance(table, Mapping):
        return table
    if CLASS not in table:
        raise ConfigError(f'A cost or a sizer is a table such as {{ class = "Impact" }}, but one is {table!r:.200}.')
    arguments = {name: x for name, x in table.items() if name != CLASS}
    kind = {"Impact": Impact, **code}.get(table[CLASS])
    if isinstance(kind, Part):
        return kind
    if kind is None or _has_unsaved(table):
        return MissingPart(table)
    try:
        return kind(**arguments)
    except TypeError as error:
        raise ConfigError(f"{table[CLASS]} cannot be made from {arguments!r:.200}: {error}.") from error


def _state(part: object) -> Any:
    return _jsonable({name: x for name, x in vars(part).items() if name not in ("_call", "_in_a_market")})


def _jsonable(values: Mapping[str, Any]) -> Any:
    def converted(value: Any) -> Any:
        convert = getattr(value, "to_dict", None) or getattr(value, "tolist", None)
        return convert() if convert else {UNSAVED: type(value).__name__}

    return to_jsonable_python(values, fallback=converted)


def _has_unsaved(table: Mapping[str, Any]) -> bool:
    return f"{{{UNSAVED!r}:" in repr(table)
