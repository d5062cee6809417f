"""Compiles the market's rules, for one account of one asset, to straight-line Python on NumPy scalars.

On a single account the rules spend nearly all their time choosing what applies and packing tuples, which is the same on
every bar. Tracing does that once, as `tf.function` would, and leaves only the arithmetic.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import optree
from numpy.lib.mixins import NDArrayOperatorsMixin

from btprep.market.settings import Market
from btprep.market.state import Nest

# Python's own syntax takes a tenth of the time of a call to NumPy. Any other ufunc is called.
SYNTAX: dict[Callable, str] = {
    np.add: "{0} + {1}",
    np.subtract: "{0} - {1}",
    np.multiply: "{0} * {1}",
    np.divide: "{0} / {1}",
    np.remainder: "{0} % {1}",
    np.negative: "-{0}",
    np.absolute: "abs({0})",
    np.equal: "{0} == {1}",
    np.not_equal: "{0} != {1}",
    np.less: "{0} < {1}",
    np.less_equal: "{0} <= {1}",
    np.greater: "{0} > {1}",
    np.greater_equal: "{0} >= {1}",
    np.bitwise_and: "{0} and {1}",
    np.bitwise_or: "{0} or {1}",
    np.invert: "not {0}",
    np.maximum: "{0} if {0} > {1} else {1}",
    np.minimum: "{0} if {0} < {1} else {1}",
    np.where: "{1} if {0} else {2}",
    np.sum: "{0}",  # over the one asset
    np.zeros_like: "np.float64(0)",
    np.ones_like: "np.float64(1)",
}


class Symbol(NDArrayOperatorsMixin):
    """A scalar that is not known yet: the `syntax` that computes it from its `operands`."""

    shape = ()

    def __init__(self, syntax: str, *operands: Any) -> None:
        self.syntax, self.operands = syntax, operands

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> "Symbol":
        return Symbol(SYNTAX.get(ufunc) or f"np.{ufunc.__name__}({_slots(operands)})", *operands)

    def __array_function__(self, function: Callable, types: Any, operands: tuple, _: Any) -> "Symbol":
        if function is np.stack:
            return Symbol(f"np.array([{_slots(operands[0])}])", *operands[0])
        return Symbol(SYNTAX[function], *operands)

    def __bool__(self) -> NoReturn:
        raise TypeError("A rule of the market cannot branch on a value. Use xp.where.")


class ScalarRule:
    """Runs `rule(xp, market, *nests)` on nests of scalars, which must have the same structure on every call."""

    def __init__(self, rule: Callable[..., Nest], market: Market) -> None:
        self._rule, self._market = rule, market
        self._compiled: Callable[..., list] | None = None

    def __call__(self, *nests: Nest) -> Nest:
        if self._compiled is None:
            symbols = optree.tree_map_with_accessor(lambda path, _: Symbol(path.codify("nests")), nests)
            outputs, self._structure = optree.tree_flatten(self._rule(np, self._market, *symbols))
            self._compiled = _compile(outputs)
        return self._structure.unflatten(self._compiled(nests))

    def __reduce__(self) -> tuple:
        return ScalarRule, (self._rule, self._market)  # generated code cannot be pickled


def fits_scalars(market: Market) -> bool:
    """Return whether the market trades one asset by built-in rules alone. The user's parts may need real arrays."""
    return not (market.one_account or market.costs or market.sizing)


def _compile(outputs: list[Any]) -> Callable[..., list]:
    """Write a function of `nests`, with one line for each distinct operation that the outputs depend on."""
    names: dict[int, str] = {}  # by the id of a symbol or a constant
    lines: dict[str, str] = {}  # {expression: its variable}
    scope: dict[str, Any] = {"np": np}

    def name_of(value: Any) -> str:
        if id(value) in names:
            return names[id(value)]
        if isinstance(value, Symbol):
            name = lines.setdefault(value.syntax.format(*map(name_of, value.operands)), f"x{len(lines)}")
        else:
            scope[name := f"c{len(scope)}"] = np.asarray(value, float if type(value) is int else None)[()]
        return names.setdefault(id(value), name)

    results = ", ".join(map(name_of, outputs))
    body = "".join(f"    {name} = {expression}\n" for expression, name in lines.items())
    exec(f"def rule(nests):\n{body}    return [{results}]", scope)  # the text holds nothing of the user's
    return scope["rule"]


def _slots(operands: Any) -> str:
    return ", ".join(f"{{{n}}}" for n in range(len(operands)))
