"""What may be traded, at what cost, and for how long."""

import re
import warnings
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, NoReturn, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from btprep._docstrings import lists_its_fields
from btprep._runtime.settings import Count, Settings
from btprep.data.names import identifier
from btprep.errors import BtprepWarning, ConfigError, suggest
from btprep.market.hours import read_session

RewardName = Literal["log_return", "profit", "differential_sharpe", "drawdown"]
REWARDS = get_args(RewardName)
EXITS = "stop_loss", "trailing_stop", "take_profit"
VOLATILITY_PERIOD = 40  # bars, in the moving average of squared returns that volatility targeting goes by

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(gt=-1, lt=1)]
NUMBER_FIRST = Field(union_mode="left_to_right")


@lists_its_fields
class Column(Settings):
    """A cost or lot size that is read from a column of the bars. With a scale of 1, the name alone will do.

    Example:
        bp.Market(spread=bp.Column(name="spread", scale=0.00001))
    """

    name: str
    """The column of the bars."""
    scale: float = 1.0
    """Multiplies its values, as for a spread that is written in points."""


def _not_a_number(text: str, field: ValidationInfo) -> str:
    """Or a number that is out of range would pass as an expression, when it is written as text."""
    if not any(map(str.isalpha, text)):
        raise ValueError(f"{field.field_name} is {text!r}, but must be a number in its range, or read some column.")
    return text


Named = Annotated[Column, BeforeValidator(lambda given: {"name": given} if isinstance(given, str) else given)]
Expression = Annotated[str, AfterValidator(_not_a_number)]
Level = Annotated[Positive | Expression | None, NUMBER_FIRST]


@lists_its_fields
class Market(Settings):
    """The rules and costs of trading. A position is chosen and sized at a close, and filled on the next bar.

    They are the same in training, in backtests and on live bars. A share is a fraction, so 0.0005 is 5 basis points.
    Each setting is also a key of a config's `[market]` table.

    Example:
        bp.Market(positions=[0, 1], fee=0.0005, stop_loss="2 * atr(14) / close", intrabar=True)
    """

    positions: tuple[Annotated[float, Field(ge=-100, le=100)], ...] = (-1.0, 0.0, 1.0)
    """The targets to choose from, as fractions of equity. Negative is short."""
    continuous: bool = False
    """Allow any target from the lowest of `positions` to the highest."""
    leverage: Annotated[float, Field(gt=0, le=1000)] = 1.0
    """Multiplies every position."""
    lot: Annotated[NonNegative | Named, NUMBER_FIRST] = 0.0
    """Holdings are whole multiples of this many units. With 0 they are fractional."""
    decide_every: Annotated[Count, Field(le=10_000)] = 1
    """The bars from one decision to the next."""
    hours: tuple[str, ...] = ()
    """When it may hold a position, as in ["Mon-Fri 08:00-16:30 Europe/London"]. With none, always."""
    tradable: Expression | None = None
    """An expression, such as "volume > 0". On a bar where it is 0, nothing fills and orders wait."""
    limit_offset: Annotated[Share | Expression | None, NUMBER_FIRST] = None
    """Place limit orders, this share better than the close. Each lasts a bar. It may be an expression."""
    multiplier: Positive = 1.0
    """For futures, the money for each point of the price. Units are then contracts."""

    target_volatility: Annotated[float, Field(gt=0, le=10)] | None = None
    """Size a position of 1 to this yearly volatility: 0.1 is 10%."""
    max_leverage: Annotated[float, Field(gt=0, le=1000)] = 4.0
    """The most that `target_volatility` multiplies a position by."""
    band: NonNegative = 0.0
    """Trade only when the exposure is further than this from the target, as a fraction of equity."""
    rebalance: Count | None = None
    """Trade back to an unchanged target every so many bars."""

    fee: Annotated[Share | Named, NUMBER_FIRST] = 0.0001
    """The share of each fill's value that is paid as commission. Any cost may be a column: { name, scale }."""
    maker_fee: Annotated[Rate | Named | None, NUMBER_FIRST] = None
    """The same for a limit order or a resting take-profit. By default it is `fee`. It may be negative."""
    unit_fee: Annotated[NonNegative | Named, NUMBER_FIRST] = 0.0
    """A commission in money for each unit that is traded, besides `fee`."""
    slippage: Annotated[Share | Named, NUMBER_FIRST] = 0.0
    """The share by which a fill is worse than the open, up to the bar's high or low."""
    spread: Annotated[NonNegative | Named, NUMBER_FIRST] = 0.0
    """The ask less the bid, in the units of the price. Each fill pays half of it."""
    interest: Annotated[NonNegative | Named, NUMBER_FIRST] = 0.0
    """The yearly rate that a short pays on its entry value."""
    funding: Annotated[Rate | Named, NUMBER_FIRST] = 0.0
    """The share of its value that a long pays, and a short receives, as each bar opens."""

    stop_loss: Level = None
    """Leave a position that has lost this share of its entry price. It may be an expression: "2 * atr(14) / close"."""
    trailing_stop: Level = None
    """The same, measured from the entry price or the best close since, whichever is better."""
    take_profit: Level = None
    """Leave a position that has gained this share of its entry price."""
    intrabar: bool = False
    """Those three exits rest in the market, and fill within a bar. Otherwise they are judged at closes."""
    cash: Positive = 100_000.0
    """The equity at the start."""
    ruin: Share = 0.1
    """Once equity falls to this share of the starting cash, the position is closed and trading ends."""
    max_drawdown: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Trading ends once equity is this share below its peak."""
    max_profit: Positive | None = None
    """Trading ends once equity is this share above the starting cash."""

    symbols: tuple[str, ...] = ()
    """Which of several instruments to trade. With none, all. Features may read the others."""
    portfolio: bool = False
    """Hold several instruments in one account, each with an equal share of it, or as weights if `continuous`."""
    neutral: bool = False
    """Take the mean off a portfolio's weights, so that its longs and shorts cancel."""
    pair: tuple[str, str] | None = None
    """Two symbols to trade as one spread. A long buys the first and sells the second."""
    hedge_ratio: float | str = 1.0
    """The units of a pair's second leg for each unit of its first: a number, or a feature expression."""

    reward: RewardName | Callable[..., Any] = "log_return"
    """What training seeks: "log_return", "profit", "differential_sharpe", "drawdown", or a function of your own."""
    drawdown_penalty: NonNegative = 1.0
    """The "drawdown" reward is the log return, less this many times any deepening of the drawdown."""
    episode_bars: Count = 1024
    """The length of a training episode. A backtest is always one episode."""
    episodes: Literal["random", "ordered", "recent"] = "random"
    """Where episodes start: "random", "ordered" (where the last one ended) or "recent" (more often in late bars)."""
    max_gap: str | None = None
    """No episode runs across a longer step between two bars than this, such as "4h"."""
    trusted: tuple[str, ...] = ()
    """Columns that are known at their bar's close, though they seem to look ahead. Or "targets", or "tradable"."""

    @property
    def choices(self) -> int | None:
        """How many targets there are to choose from, unless they are continuous."""
        return None if self.continuous else len(self.positions)

    @property
    def legs(self) -> int:
        """The assets that make up one position."""
        return 2 if self.pair else 1

    @property
    def one_account(self) -> bool:
        """Whether all the traded instruments share an account. Otherwise each has its own."""
        return self.portfolio or bool(self.pair)

    @property
    def named_symbols(self) -> tuple[str, ...]:
        """The symbols to trade, if it names them."""
        return self.pair or self.symbols

    @property
    def weighted(self) -> bool:
        """Whether positions are weights that compete for the equity. Otherwise each has an equal share of it."""
        return self.portfolio and self.continuous

    @property
    def exits(self) -> list[str]:
        """The names of the stops and the take-profit that are set."""
        return [name for name in EXITS if getattr(self, name)]

    @property
    def columns(self) -> set[str]:
        """The names of the bars' columns that hold terms of trade, and so are no signals."""
        named = {identifier(setting.name) for _, setting in self if isinstance(setting, Column)}
        return named | {"raw_close", "contract", "dividend", "split", "delisting_return", "spread", "bid", "ask"}

    @property
    def expressions(self) -> dict[str, str]:
        """The feature expressions that its rules read at each close, by the name of their setting."""
        given = {name: getattr(self, name) for name in ("hedge_ratio", "tradable", "limit_offset", *EXITS)}
        if self.target_volatility:
            returns = "returns(close)"
            if self.pair:
                other, ratio = f"col({identifier(self.pair[1]) + '.close'!r})", f"({self.hedge_ratio})"
                returns = f"(diff(close) - {ratio} * diff({other})) / (close + abs({ratio} * {other}))"
            given["target_volatility"] = f"(ema(({returns}) ** 2, {VOLATILITY_PERIOD}) * bars_per_year()) ** 0.5"
        return {name: text for name, text in given.items() if isinstance(text, str)}

    @field_validator("positions")
    @classmethod
    def _offer_a_choice(cls, positions: tuple[float, ...]) -> tuple[float, ...]:
        if len(positions) < 2 or len(set(positions)) < len(positions):
            raise ValueError(f"positions is {list(positions)}, but needs two or more values, each once, as in [0, 1].")
        return positions

    @field_validator("hours", "symbols", "trusted", mode="before")
    @classmethod
    def _allow_one(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("hours")
    @classmethod
    def _read_hours(cls, hours: tuple[str, ...]) -> tuple[str, ...]:
        for text in hours:
            read_session(text)
        return hours

    @field_validator("tradable")
    @classmethod
    def _warn_of_hindsight(cls, text: str | None) -> str | None:
        prices = set(re.findall(r"\b(?:high|low|close)\b", text or ""))
        if prices - {"high", "low"} or len(prices) == 1:
            warnings.warn(
                f"tradable is {text!r}, and it decides whether an order fills at that same bar's open. So it looks "
                "ahead, unless it only marks halts. Put a filter on prices in the strategy.",
                BtprepWarning,
                stacklevel=2,
            )
        return text

    @field_validator("max_gap", mode="before")
    @classmethod
    def _read_gap(cls, gap: Any) -> str | None:
        import pandas as pd  # here, so that `btprep --help` need not wait for it

        has_unit = isinstance(gap, timedelta) or (isinstance(gap, str) and any(map(str.isalpha, gap)))
        if gap is not None and not (has_unit and pd.to_timedelta(gap, errors="coerce") > timedelta(0)):
            raise ValueError(f'max_gap is {gap!r}, but must be a duration with its unit, such as "4h" or "3D".')
        return gap and str(gap)

    @field_validator("reward", mode="before")
    @classmethod
    def _know_the_reward(cls, reward: Any) -> Any:
        if not callable(reward) and reward not in REWARDS:
            raise ValueError(f"There is no reward {reward!r}. {suggest(str(reward), REWARDS)}")
        return reward

    @field_serializer("reward", when_used="json")
    def _name_the_reward(self, reward: Any) -> str:
        return reward if isinstance(reward, str) else f"{getattr(reward, '__name__', type(reward).__name__)}()"

    @model_validator(mode="after")
    def _hold_assets_one_way(self) -> Self:
        if self.pair and (self.portfolio or self.symbols):
            raise ValueError("pair names the two symbols that are traded, so leave out portfolio and symbols.")
        if not self.pair and self.hedge_ratio != 1:
            raise ValueError('hedge_ratio belongs to a pair. Name its two symbols, as in pair = ["gld", "gdx"].')
        if self.neutral and not self.portfolio:
            raise ValueError("neutral balances the assets of one account, so it needs portfolio = true.")
        if self.pair and (self.intrabar or self.limit_offset is not None):
            raise ValueError(
                "A pair's spread has no known high or low, so its orders cannot rest within a bar. "
                "Leave out intrabar and limit_offset."
            )
        traded = self.named_symbols
        if len(set(traded)) < len(traded):
            raise ValueError(f"The symbols to trade are {list(traded)}, but each may be named only once.")
        return self


def market_from(table: Mapping[str, Any], code: Mapping[str, Any]) -> Market:
    """From a config or a saved run, in which a reward function is only a name to be looked up in the user's `code`."""
    reward = table.get("reward", REWARDS[0])
    if not isinstance(reward, str) or reward in REWARDS:
        return Market(**table)
    name = reward.removesuffix("()")
    return Market(**{**table, "reward": code.get(name) or (name if name == reward else _absent_reward(name))})


def _absent_reward(name: str) -> Callable[..., NoReturn]:
    """An agent can trade without its reward, so only more training is refused."""

    def refuse(*_: object) -> NoReturn:
        raise ConfigError(
            f"The agent's reward is the function {name}, and no code is taken from a run. To train on, pass it as "
            f"btprep.load(path, custom_objects={{{name!r}: ...}}), or give the command its file with --code."
        )

    refuse.__name__ = name
    return refuse
