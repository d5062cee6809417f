"""The settings of a recurrent policy, apart from its encoder."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from btprep.layers.features import check_expressions
from btprep.market.series import AccountSeries
from btprep.settings import Count, Settings


class PolicySettings(Settings):
    features: Annotated[tuple[str, ...], Field(min_length=1)] = (
        "diff(log(close)) / sma(diff(log(close)) ** 2, 64) ** 0.5",
        "(close - ema(close, [8, 32])) / atr(32) / 4",
    )
    """Expressions over the bars' columns. They should not depend on the scale of the price."""
    window: Count | None = None
    """The bars behind each decision, for an encoder that has no window of its own."""
    cell: Literal["lstm", "gru"] = "lstm"
    """The recurrent cell: "lstm" or "gru"."""
    units: Annotated[tuple[Count, ...], Field(min_length=1, max_length=64)] = (64,)
    """The width of each cell in the stack."""
    account: tuple[AccountSeries, ...] = ("position", "exposure", "unrealised", "bars_held")
    """What it sees of its account, beside its last action and return. There are also "realised" and "drawdown"."""
    static_graph: bool = False
    """Unroll as a static graph in place of a compiled loop. The results are the same, and it is slower."""

    @field_validator("features", "units", "account", mode="before")
    @classmethod
    def _list_a_single_value(cls, value: object) -> object:
        return (value,) if isinstance(value, str | int) else value

    @field_validator("features")
    @classmethod
    def _parse(cls, features: tuple[str, ...]) -> tuple[str, ...]:
        check_expressions(features)
        return features
