"""The settings of streams and policies, apart from the Keras objects in them."""

from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from btprep._runtime.settings import Count, Settings, Window
from btprep.layers.expressions.syntax import parse_all
from btprep.market.observation import ACCOUNT_SERIES, AccountSeries

FEATURES = ("diff(log(close)) / sma(diff(log(close)) ** 2, 64) ** 0.5", "(close - ema(close, [8, 32])) / atr(32) / 4")
ACCOUNT: tuple[AccountSeries, ...] = ("position", "exposure", "unrealised", "bars_held")
UNITS = (64,)


def _parsed(features: tuple[str, ...]) -> tuple[str, ...]:
    parse_all(features)  # refuses a faulty one now, before the columns are known
    return features


Item = TypeVar("Item")
OneOrMore = Annotated[tuple[Item, ...], BeforeValidator(lambda x: (x,) if isinstance(x, str | int) else x)]


class StreamSettings(Settings, title="The policy"):
    features: Annotated[OneOrMore[str], Field(min_length=1), AfterValidator(_parsed)] = FEATURES
    """Expressions over the bars' columns. They should not depend on the scale of the price."""
    window: Window | None = None
    """The bars behind each decision, for an encoder that has no window of its own."""


class AccountStreamSettings(Settings, title="The policy"):
    series: Annotated[OneOrMore[AccountSeries], Field(min_length=1)] = ACCOUNT_SERIES
    window: Window | None = None


class PolicySettings(Settings, title="The policy"):
    units: Annotated[OneOrMore[Count], Field(min_length=1, max_length=64)] = UNITS
    """The width of each layer of the core."""
    account: OneOrMore[AccountSeries] | None = None
    """What it sees of its account, from "position", "exposure", "unrealised", "bars_held", "realised" and "drawdown".
    By default it is the first four, or under Direct none."""
    embed: dict[str, Annotated[Count, Field(le=1024)]] = Field(default={})
    """The length of a learned vector for each symbol, or each code in a column, as in { symbol = 4, sector = 2 }."""
    linear_path: bool = True
    """Under Direct, add the network's output to that of a sparse regression on the columns that the features read."""
    separate_critic: bool = False
    """Give the value function its own copy of the streams and the core."""
    static_graph: bool = False
    """Unroll as a static graph in place of a compiled loop. The results are the same, and it is slower."""
    skip_connection: bool = True
    """Show the core the newest features too, beside what an encoder of your own makes of them."""


class CellSettings(Settings, title="The policy"):
    cell: Literal["lstm", "gru", "mingru", "layer_norm_lstm"] = "lstm"
    """The recurrent cell: "lstm", "gru", "mingru" or "layer_norm_lstm"."""
