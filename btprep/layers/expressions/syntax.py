"""Reads a feature expression into a tree. Python's parser finds the structure, and nothing is ever evaluated."""

import ast
import contextlib
import functools
import inspect
import json
import keyword
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from btprep.errors import ConfigError, suggest
from btprep.layers import base
from btprep.layers.base import TIME, CausalLayer, constructor

MAX_LENGTH = 2_000
MAX_DEPTH = 100
MAX_TOTAL_LENGTH = 50_000

_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_ON_NUMBERS: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": math.pow,
}
_ADVICE: dict[type, str] = {
    ast.BitAnd: "Write `a and b` in place of `a & b`.",
    ast.BitOr: "Write `a or b` in place of `a | b`.",
    ast.BitXor: "Write `a ** b` for a power, or `a != b` for one condition without the other.",
    ast.Invert: "Write `not a` in place of `~a`.",
    ast.IfExp: "Write `where(condition, a, b)` in place of `a if condition else b`.",
}
_MISTAKEN_FOR = {"max": "maximum", "min": "minimum"}


@dataclass(frozen=True)
class ColumnRef:
    """A column of the bars, by name."""

    name: str
    quoted: bool = False  # as in col("bid_*"), where it may be a pattern


@dataclass(frozen=True)
class Call:
    """A function applied to series, with the layer that computes it."""

    function: str  # as written, with the asset if there is one
    layer: CausalLayer  # equal calls reuse one built-in layer, so copy it before building it
    inputs: Sequence["Series"]
    arguments: Sequence[tuple[str, Any]]  # those written, in order
    keywords: frozenset[str]  # the ones among them that were written with their names
    part: str | None = None


@dataclass(frozen=True)
class Operation:
    """Operands with a symbol between each pair, as in `a + b` or `a < b <= c`, or a single one after `-` or `not`."""

    symbols: tuple[str, ...]
    operands: Sequence["Series"]


Series = ColumnRef | Call | Operation | float  # a number is the same at every bar


def parse_all(expressions: str | Sequence[str]) -> list[tuple[str, Series]]:
    """Parse the expressions, and return each one's text with its tree."""
    texts = [expressions] if isinstance(expressions, str) else expressions
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise ConfigError(f'Features are a list of strings, such as ["zscore(close, 64)"], not {expressions!r:.200}.')
    if not texts:
        raise ConfigError('There are no features. Give at least one expression, such as "zscore(close, 64)".')
    if len(texts) > 1 and sum(map(len, texts)) > MAX_TOTAL_LENGTH:
        raise ConfigError(f"The features have over {MAX_TOTAL_LENGTH:,} characters in all. Use banks or patterns.")
    return [(text, parse(text)) for text in texts]


def column_expression(name: str) -> str:
    """Return how an expression spells a column: by its bare name where the syntax allows that, or else with `col`."""
    words = name.split(".")
    plain = len(words) <= 2 and all(word.isidentifier() and not keyword.iskeyword(word) for word in words)
    return name if plain else f"col({name!r})"


def columns_in(series: Series) -> Iterator[ColumnRef]:
    """Yield every column that a tree reads."""
    match series:
        case ColumnRef():
            yield series
        case Call(inputs=parts) | Operation(operands=parts):
            for part in parts:
                yield from columns_in(part)


def parse(text: str) -> Series:
    """Parse one expression into a tree, or raise a ConfigError that quotes it."""
    with blaming(text):
        if len(text) > MAX_LENGTH:
            raise ConfigError(f"It has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. Split it up.")
        try:
            tree = ast.parse(text.strip().replace("\n", " "), mode="eval")
        except (SyntaxError, ValueError) as error:
            if "too many nested" in str(error):
                raise _too_deep() from None
            raise ConfigError(
                f"It cannot be read: {getattr(error, 'msg', error)}. "
                'A column whose name is not a plain word is written as col("its name").'
            ) from None
        except (RecursionError, MemoryError):
            raise _too_deep() from None
        return _convert(tree.body, depth=1)


@contextlib.contextmanager
def blaming(text: str) -> Iterator[None]:
    """Prefix any ConfigError in the block with the expression."""
    try:
        yield
    except ConfigError as error:
        shown = text if len(text) <= 120 else text[:120] + "..."
        raise ConfigError(f"In the feature {shown!r}: {error}") from None


def _too_deep() -> ConfigError:
    return ConfigError(f"It is nested more than {MAX_DEPTH} deep, which is the limit. Split it up.")


def _convert(node: ast.expr, depth: int) -> Series:
    """Convert a node of Python's syntax to a tree. Arithmetic on plain numbers is folded at once."""
    if depth > MAX_DEPTH:
        raise _too_deep()
    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            return _number(node, lambda: float(value))
        case ast.Name(id=name):
            return ColumnRef(name)
        case ast.Attribute(value=ast.Name(id=asset), attr=name):
            return ColumnRef(f"{asset}.{name}")
        case ast.Attribute(value=ast.Call() as call, attr=part):
            return _part(_convert(call, depth), part)
        case ast.Call(func=ast.Name(id=base.COLUMN_FUNCTION)):
            return _quoted_column(node)
        case ast.Call(func=ast.Name(id=name)):
            return _call(node, "", name, depth)
        case ast.Call(func=ast.Attribute(value=ast.Name(id=asset), attr=name)):
            return _call(node, f"{asset}.", name, depth)
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _convert(operand, depth + 1)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            term = _convert(operand, depth + 1)
            return -term if isinstance(term, float) else Operation(("-",), [term])
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _SYMBOLS:
            symbol, a, b = _SYMBOLS[type(op)], _convert(left, depth + 1), _convert(right, depth + 1)
            if isinstance(a, float) and isinstance(b, float):
                return _number(node, lambda: _ON_NUMBERS[symbol](a, b))
            return Operation((symbol,), [a, b])
        case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _COMPARISONS for op in ops):
            symbols = tuple(_COMPARISONS[type(op)] for op in ops)
            return Operation(symbols, [_convert(each, depth + 1) for each in (left, *rest)])
        case ast.BoolOp(op=op, values=values):
            symbols = ("and" if isinstance(op, ast.And) else "or",) * (len(values) - 1)
            return Operation(symbols, [_convert(each, depth + 1) for each in values])
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return Operation(("not",), [_convert(operand, depth + 1)])
    advice = _ADVICE.get(
        type(getattr(node, "op", node)),
        "An expression is made of columns, numbers, functions, + - * / **, < <= > >= == != and the words and, or, not.",
    )
    raise ConfigError(f"{_excerpt(node)} is not allowed. {advice}")


def _excerpt(node: ast.expr) -> str:
    """Return a node's source text, for an error message."""
    try:
        return ast.unparse(node)
    except RecursionError:
        raise _too_deep() from None


def _number(node: ast.expr, compute: Callable[[], float]) -> float:
    """Return the value of a node that holds only numbers, or raise a ConfigError if it is not finite."""
    with contextlib.suppress(ArithmeticError, ValueError):
        if math.isfinite(value := compute()):
            return value
    raise ConfigError(f"{_excerpt(node):.120} is not a finite number.")


def _quoted_column(node: ast.Call) -> ColumnRef:
    match node:
        case ast.Call(args=[ast.Constant(value=str() as name)], keywords=[]):
            return ColumnRef(name, quoted=True)
    raise ConfigError('col takes one name or pattern in quotes, as in col("adj close") or col("bid_*").')


def _part(call: Series, part: str) -> Call:
    if not isinstance(call, Call) or not call.layer.parts:
        raise ConfigError(f"There is nothing to pick with .{part}: only a function with several results has parts.")
    if part not in call.layer.parts:
        raise ConfigError(f"{call.function} has no part {part!r}. {suggest(part, call.layer.parts)}")
    return replace(call, part=part)


def _call(node: ast.Call, asset: str, name: str, depth: int) -> Call:
    """Convert a function call. `asset` is the prefix of `eth.atr(14)`, with its dot, or is empty."""
    kind: Any = base.find(name)
    arity = 0 if kind.columns else kind.arity
    usage = f"Write it as {_usage(name, kind, arity)}."
    if name in _MISTAKEN_FOR:
        usage += f" To compare two series bar by bar, write {_MISTAKEN_FOR[name]}(a, b)."
    if asset and arity:
        raise ConfigError(f"{name} takes a series, so the asset goes there: {name}({asset}close, ...).")
    if len(node.args) < arity:
        raise ConfigError(f"{name} is missing its input. {usage}")
    positional, named = node.args[arity:], {str(each.arg): each.value for each in node.keywords}
    inputs, implied = [_convert(each, depth + 1) for each in node.args[:arity]], {}
    # sqrt(252) is meant, but rsi(14) has lost its series.
    remembers = kind.initial_state is not CausalLayer.initial_state
    if remembers and inputs and all(isinstance(each, float) for each in inputs):
        raise ConfigError(f"{_excerpt(node.args[0])} is a number, where a series such as close is needed. {usage}")
    own = len(_arguments(kind).parameters)  # an optional series comes after the layer's own arguments
    if kind._optional and (extra := positional.pop(own) if positional[own:] else named.pop(kind._operands[-1], None)):
        if isinstance(extra, ast.Constant):
            raise ConfigError(f"{_excerpt(extra)} is a constant, where a series such as a column is needed. {usage}")
        inputs, implied = [*inputs, _convert(extra, depth + 1)], {kind._optional: True}
    try:
        keywords = {key: _literal(value) for key, value in named.items()}
        bound = _arguments(kind).bind(*map(_literal, positional), **keywords)
    except TypeError as error:
        raise ConfigError(f"{name} has the wrong arguments ({error}). {usage}") from None
    try:
        arguments = bound.arguments | implied
        layer = _stock_layer(kind, json.dumps(arguments)) if base.is_stock(kind) else kind(**arguments)
    except ConfigError as error:
        raise ConfigError(f"{error} {usage}" if name in _MISTAKEN_FOR else str(error)) from None
    columns = [ColumnRef(column if column == TIME else asset + column) for column in kind.columns]
    return Call(asset + name, layer, inputs or columns, [*bound.arguments.items()], frozenset(keywords))


@functools.lru_cache(maxsize=1024)
def _stock_layer(kind: type[CausalLayer], arguments: str) -> CausalLayer:
    """Make a layer from its arguments in JSON. Keras is slow to make one, and expressions repeat their calls."""
    return kind(**json.loads(arguments))


def _arguments(kind: type[CausalLayer]) -> inspect.Signature:
    """Return the signature of the layer's arguments that an expression may write."""
    return inspect.Signature([each for name, each in constructor(kind).parameters.items() if name != kind._optional])


def _literal(node: ast.expr) -> Any:
    """Read an argument that is not a series: a number, a string, a truth value or a list of numbers."""
    match node:
        case ast.Constant(value=int() | float() | str() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_literal(item) for item in items]
    raise TypeError(f"{_excerpt(node):.120} is not a plain number or a list of them")


def _usage(name: str, kind: type[CausalLayer], arity: int) -> str:
    """Describe how a call is written, for an error message."""
    inputs = ["x", "y"][:arity] if arity <= 2 else [f"x{index + 1}" for index in range(arity)]
    if len(kind._operands) == arity:
        inputs = list(kind._operands)
    optional = [f"[{kind._operands[-1]}]"] if kind._optional else []
    own = _arguments(kind).parameters.values()
    arguments = [each.name if each.default is each.empty else f"{each.name}={each.default!r}" for each in own]
    return f"{name}({', '.join([*inputs, *arguments, *optional])})"
