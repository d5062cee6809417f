"""`Market`: the settings for what may be traded, at what cost, and for how long."""

import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, NoReturn, Self, get_args

from pydantic import (
    AfterValidator,
    Field,
    InstanceOf,
    PlainSerializer,
    PlainValidator,
    StrictBool,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from btprep._docstrings import lists_its_fields
from btprep._runtime.settings import Count, Settings
from btprep.data.names import identifier
from btprep.errors import ConfigError, suggest
from btprep.market.hours import read_session
from btprep.market.parts import Cost, Sizer, freeze_part, part_from_table, table_of
from btprep.market.terms import TERMS, Column, Given, Term, parse_term

RewardName = Literal["log_return", "profit", "differential_sharpe", "drawdown"]
REWARDS = get_args(RewardName)
EXITS = "stop_loss", "trailing_stop", "take_profit"
VOLATILITY_PERIOD = 40  # bars, in the moving average of squared returns that volatility targeting goes by
MIN_VARIANCE = 1 / 25  # of the mean variance so far, or stale prices would look risk-free

COST_SETTINGS = (
    *("fee", "maker_fee", "unit_fee", "slippage", "spread"),
    *("interest", "margin_rate", "cash_rate", "funding", "costs"),
)
# Columns that the market reads if the bars have them, and the columns from which the reader derives those.
OPTIONAL_COLUMNS = "raw_close", "contract", "delisting_return", "spread", "ask"
SOURCE_COLUMNS = "dividend", "split", "bid"


def _not_a_number(text: str, field: ValidationInfo) -> str:
    """Reject numeric text such as "-1", which would skip the range check."""
    if not any(map(str.isalpha, text)):
        raise ValueError(f"{field.field_name} is {text!r}, but must be a number in its range, or read some column.")
    return text


def _term(value: Any, field: ValidationInfo) -> Given:
    return parse_term(str(field.field_name), value)


def _dumped(given: Given) -> Any:
    return given.model_dump() if isinstance(given, Column) else given


NUMBER_FIRST = Field(union_mode="left_to_right")
AS_A_TABLE = PlainSerializer(table_of, when_used="json")
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Leverage = Annotated[float, Field(gt=0, le=1000)]
Expression = Annotated[str, AfterValidator(_not_a_number)]
Level = Annotated[Positive | Expression | None, NUMBER_FIRST]
TermSetting = Annotated[Any, PlainValidator(_term), PlainSerializer(_dumped)]


@lists_its_fields
class Market(Settings):
    """The rules and costs of trading. A position is chosen and sized at a close, and filled on the next bar.

    They are the same in training, in backtests and on live bars. Fractions are not percentages: 0.0005 is 5 basis
    points. Each setting is also a key of a config's `[market]` table.

    Every cost, and `lot`, `multiplier`, `fx`, `futures`, `band` and `universe`, may be a number, a dict or a Series by
    symbol, a column of the bars, or a feature expression.

    Example:
        bp.Market(positions=[0, 1], fee=0.0005, stop_loss="2 * atr(14) / close", intrabar=True)
    """

    positions: tuple[Annotated[float, Field(ge=-100, le=100)], ...] = (-1.0, 0.0, 1.0)
    """The positions to choose from, as fractions of equity. Negative is short. No strategy goes beyond their range."""
    continuous: bool = False
    """Allow any position from the lowest of `positions` to the highest."""
    leverage: Leverage = 1.0
    """Multiplies every position."""
    decide_every: Annotated[Count, Field(le=10_000)] = 1
    """The bars from one decision to the next."""
    hours: tuple[str, ...] = ()
    """When a position may be held, as in ["Mon-Fri 08:00-16:30 Europe/London"]. With none, always."""
    tradable: Annotated[Literal[True] | Expression | None, NUMBER_FIRST] = None
    """An expression. Where it is 0, orders wait. By default they wait on padded bars, and with true on none."""
    limit_offset: Annotated[Fraction | Expression | None, NUMBER_FIRST] = None
    """Place limit orders, this fraction better than the close. Each lasts a bar. It may be an expression."""

    lot: TermSetting = 0.0
    """Holdings are whole multiples of this many units. With 0 they are fractional."""
    multiplier: TermSetting | None = None
    """For futures, the money for each point of the price. Units are then contracts."""
    futures: StrictBool | TermSetting | None = Field(None, union_mode="left_to_right")
    """A future ties up no cash, and its lots round to the nearest. By default, true if `multiplier` is given."""
    fx: TermSetting | None = None
    """The account's money for one unit of the instrument's currency."""

    target_volatility: Annotated[float, Field(gt=0, le=10)] | None = None
    """Size positions to this yearly volatility: 0.1 is 10%."""
    volatility_of: Literal["account", "asset"] = "account"
    """Whether a portfolio's whole "account" has the target volatility, or each "asset" as if it were held alone."""
    max_scale: Leverage | None = None
    """A cap on the factor by which volatility targeting multiplies an asset's position."""
    sizing: tuple[Annotated[InstanceOf[Sizer], AS_A_TABLE], ...] = ()
    """Sizers of your own, which run after volatility targeting and before the caps."""
    max_weight: Leverage | None = None
    """A cap on any one position, as a fraction of equity."""
    max_leverage: Leverage | None = None
    """A cap on the gross exposure, as a multiple of equity."""
    band: TermSetting = 0.0
    """Trade only when the exposure is further than this from the target, as a fraction of the full position."""
    band_of: Literal["position", "equity"] = "position"
    """What the band is a fraction of: what a "position" of 1 comes to in that asset, or the "equity"."""
    rebalance: Annotated[Count | str | None, NUMBER_FIRST] = None
    """Trade back to the target every so many bars. With "1W", "1M", "3M" or "1Y", decide only as each period begins."""

    fee: TermSetting = 0.0001
    """The fraction of each fill's value that is paid as commission. A column in other units is { name, scale }."""
    maker_fee: TermSetting | None = None
    """The commission for a limit order or a resting take-profit. By default it is `fee`. It may be negative."""
    unit_fee: TermSetting = 0.0
    """A commission for each unit that is traded, in the instrument's currency, besides `fee`."""
    slippage: TermSetting = 0.0
    """The fraction by which a fill is worse than the open, up to the bar's high or low."""
    spread: TermSetting | None = None
    """The ask less the bid, in the units of the price. Each fill pays half. By default, any column of that name."""
    interest: TermSetting = 0.0
    """The yearly rate that a short pays on its entry value, and that borrowed cash pays."""
    margin_rate: TermSetting | None = None
    """The yearly rate that borrowed cash pays, if that is not `interest`."""
    cash_rate: TermSetting = 0.0
    """The yearly rate that cash earns. It is also the risk-free rate of every ratio."""
    funding: TermSetting = 0.0
    """The fraction of its value that a long pays, and a short receives, as each bar opens."""
    costs: tuple[Annotated[InstanceOf[Cost], AS_A_TABLE], ...] = ()
    """More costs, such as [Impact(0.1)]. In a config, [{ class = "Impact", coefficient = 0.1 }]."""

    stop_loss: Level = None
    """Leave a position that has lost this fraction of its entry price, or an expression: "2 * atr(14) / close"."""
    trailing_stop: Level = None
    """A stop that is measured from the entry price or the best close since, whichever is better."""
    take_profit: Level = None
    """Leave a position that has gained this fraction of its entry price."""
    intrabar: bool = False
    """Stops and take-profits rest in the market and fill within a bar. Otherwise they are judged at closes."""
    cash: Positive = 100_000.0
    """The equity at the start."""
    ruin: Fraction = 0.1
    """Once equity falls to this fraction of the starting cash, the position is closed and trading ends."""
    margin: Fraction | None = 0.0
    """The fraction of its positions' value that equity must stay above. Otherwise all is closed at once, for good."""
    max_drawdown: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Trading ends once equity is this fraction below its peak."""
    max_profit: Positive | None = None
    """Trading ends once equity is this fraction above the starting cash."""

    symbols: tuple[str, ...] = ()
    """Which of several instruments to trade. With none, all. Features may read the others."""
    portfolio: bool = False
    """Hold several instruments in one account."""
    allocation: Literal["equal", "scaled", "weights", "softmax"] | None = None
    """How a portfolio's positions become weights. By default "equal", or "scaled" if `continuous`.

    "softmax" is long only: an asset gets exp(10 * position) / (1 + the sum of those), and the rest is cash.
    """
    universe: TermSetting | None = None
    """An expression. Where it is 0, an asset holds nothing, gets no allocation and is left out of cross-sections."""
    delist_after: Annotated[float, Field(gt=0)] = 45.0
    """The days without a bar after which an asset of a portfolio or a pair is sold at its last close."""
    fixed_universe: bool = False
    """Keep each asset's allocation whether it has bars or not, and delist none."""
    neutral: bool = False
    """Take the mean off a portfolio's weights, so that its longs and shorts cancel."""
    pair: tuple[str, str] | None = None
    """Two symbols to trade as one spread. A long buys the first and sells the second."""
    hedge_ratio: float | str = 1.0
    """The units of a pair's second leg for each unit of its first: a number, or a feature expression."""

    reward: RewardName | Callable[..., Any] = "log_return"
    """What training maximises: "log_return", "profit", "differential_sharpe", "drawdown", or a function of your own."""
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
        """The number of positions to choose from, or None if they are continuous."""
        return None if self.continuous else len(self.positions)

    @property
    def legs(self) -> int:
        """The number of assets in one position."""
        return 2 if self.pair else 1

    @property
    def one_account(self) -> bool:
        """Whether all the traded instruments share an account. Otherwise each has its own."""
        return self.portfolio or bool(self.pair)

    @property
    def named_symbols(self) -> tuple[str, ...]:
        """The symbols to trade, or () for all."""
        return self.pair or self.symbols

    @property
    def allocation_in_force(self) -> str:
        """The `allocation`, or its default."""
        return self.allocation or ("scaled" if self.portfolio and self.continuous else "equal")

    @property
    def weighted(self) -> bool:
        """Whether positions are portfolio weights. Otherwise each is a fraction of an equal part of the equity."""
        return self.allocation_in_force != "equal"

    @property
    def period(self) -> tuple[int, str] | None:
        """The length and the unit, "W", "M" or "Y", of the calendar period at whose start decisions are made."""
        return (int(self.rebalance[:-1]), self.rebalance[-1]) if isinstance(self.rebalance, str) else None

    @property
    def terms(self) -> dict[str, Term]:
        """The terms of trade that have an effect, including any that the user's costs and sizers read."""
        given = {name: getattr(self, name) for name in TERMS}
        given["futures"] = self.multiplier is not None if self.futures is None else self.futures
        given = {name: x for name, x in given.items() if x is not None and x != TERMS[name][1]}
        given |= {name: parse_term(name, x) for part in (*self.costs, *self.sizing) for name, x in part.terms.items()}
        return {name: Term(name, x) for name, x in given.items()}

    @property
    def cost_settings(self) -> dict[str, Any]:
        """The settings that say what trading costs, ready for JSON."""
        return self.model_dump(mode="json", include=set(COST_SETTINGS))

    @property
    def exits(self) -> list[str]:
        """The names of the stops and the take-profit that are set."""
        return [name for name in EXITS if getattr(self, name)]

    @property
    def columns(self) -> set[str]:
        """The columns of the bars that hold terms of trade, and so are not signals."""
        read = {term.column for term in self.terms.values() if term.column and term.name in TERMS}
        return {*read, *OPTIONAL_COLUMNS, *SOURCE_COLUMNS}

    @property
    def expressions(self) -> dict[str, str]:
        """The feature expressions that the rules read at each close, by the name of their setting or term."""
        given = {name: term.given for name, term in self.terms.items()}
        given |= {name: getattr(self, name) for name in ("hedge_ratio", "tradable", "limit_offset", *EXITS)}
        if self.target_volatility:
            returns = "_returns(close)"
            if self.pair:
                other, ratio = f"col({identifier(self.pair[1]) + '.close'!r})", f"({self.hedge_ratio})"
                returns = f"(_diff(close) - {ratio} * _diff({other})) / (close + _abs({ratio} * {other}))"
            variance = f"_ema(({returns}) ** 2, {VOLATILITY_PERIOD})"
            if not self.max_scale:
                variance = f"_maximum({variance}, {MIN_VARIANCE} * _cummean(({returns}) ** 2))"
            given["target_volatility"] = f"({variance} * _bars_per_year()) ** 0.5"
        return {name: text for name, text in given.items() if isinstance(text, str)}

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # a term by symbol is a dict, which has no hash of its own

    @field_validator("positions")
    @classmethod
    def _check_positions(cls, positions: tuple[float, ...]) -> tuple[float, ...]:
        if len(positions) < 2 or len(set(positions)) < len(positions):
            raise ValueError(f"positions is {list(positions)}, but needs two or more values, each once, as in [0, 1].")
        return positions

    @field_validator("hours", "symbols", "trusted", mode="before")
    @classmethod
    def _wrap_in_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("hours")
    @classmethod
    def _read_hours(cls, hours: tuple[str, ...]) -> tuple[str, ...]:
        for text in hours:
            read_session(text)
        return hours

    @field_validator("rebalance")
    @classmethod
    def _read_period(cls, given: int | str | None) -> int | str | None:
        if isinstance(given, str) and not re.fullmatch(r"[1-9]\d{0,2}[WMY]", given):
            raise ValueError(
                f'rebalance is {given!r}, but must be a number of bars, or a period such as "1W", "1M", "3M" or "1Y".'
            )
        return given

    @field_validator("costs", "sizing", mode="before")
    @classmethod
    def _make_parts(cls, given: Any) -> Any:
        return [freeze_part(part_from_table(x, {})) for x in (given if isinstance(given, list | tuple) else [given])]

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
    def _check_reward(cls, reward: Any) -> Any:
        if not callable(reward) and reward not in REWARDS:
            raise ValueError(f"There is no reward {reward!r}. {suggest(str(reward), REWARDS)}")
        return reward

    @field_serializer("reward", when_used="json")
    def _serialise_reward(self, reward: Any) -> str:
        return reward if isinstance(reward, str) else f"{getattr(reward, '__name__', type(reward).__name__)}()"

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.pair and (self.portfolio or self.symbols):
            raise ValueError("pair names the two symbols that are traded, so leave out portfolio and symbols.")
        if not self.pair and self.hedge_ratio != 1:
            raise ValueError('hedge_ratio belongs to a pair. Name its two symbols, as in pair = ["gld", "gdx"].')
        for name in ("neutral", "allocation"):
            if getattr(self, name) and not self.portfolio:
                raise ValueError(f"{name} divides one account among several assets, so it needs portfolio = true.")
        if self.neutral and self.allocation == "softmax":
            raise ValueError('allocation = "softmax" is long only, so it cannot be neutral. Use "scaled".')
        if self.period and self.decide_every > 1:
            raise ValueError(f"rebalance = {self.rebalance!r} says when to decide, so leave out decide_every.")
        if self.pair and (self.intrabar or self.limit_offset is not None):
            raise ValueError(
                "A pair's spread has no known high or low, so its orders cannot rest within a bar. "
                "Leave out intrabar and limit_offset."
            )
        one_point_value = all(isinstance(x or 1.0, float) for x in (self.multiplier, self.fx))
        if self.pair and self.target_volatility and not one_point_value:
            raise ValueError(
                "A pair's volatility is that of its spread in points, so its legs need the same multiplier and fx. "
                "Leave out target_volatility, or trade the two as a portfolio."
            )
        traded = self.named_symbols
        if len(set(traded)) < len(traded):
            raise ValueError(f"The symbols to trade are {list(traded)}, but each may be named only once.")
        return self

    @model_validator(mode="after")
    def _check_term_names(self) -> Self:
        read: dict[str, Given] = {}
        for part in (*self.costs, *self.sizing):
            for name, given in part.terms.items():
                if name in Market.model_fields or read.setdefault(name, term := parse_term(name, given)) != term:
                    raise ValueError(f"{part!r:.200} reads a term called {name!r}, but that name is taken. Rename it.")
        for name, given in self.terms.items() if self.pair else ():
            if isinstance(given.given, str):
                raise ValueError(
                    f"A pair's expressions are worked out for its first leg alone, so its {name} cannot be "
                    f"{given.given!r}. Give each leg a column of it."
                )
        return self


def market_from(table: Mapping[str, Any], code: Mapping[str, Any]) -> Market:
    """Build a market from a config or a saved run. `code` has the user's reward, costs and sizers by name."""
    found = dict(table)
    for name in ("costs", "sizing"):
        if isinstance(parts := table.get(name), list | tuple):
            found[name] = [part_from_table(part, code) for part in parts]
    reward = table.get("reward", REWARDS[0])
    if isinstance(reward, str) and reward not in REWARDS:
        name = reward.removesuffix("()")
        found["reward"] = code.get(name) or (name if name == reward else _missing_reward(name))
    return Market(**found)


def _missing_reward(name: str) -> Callable[..., NoReturn]:
    """Return a stand-in for a reward function that was not given. The agent can trade, but training raises."""

    def refuse(*_: object) -> NoReturn:
        raise ConfigError(
            f"The agent's reward is the function {name}, and no code is taken from a run. To train on, pass it as "
            f"btprep.load(path, custom_objects={{{name!r}: ...}}), or give the command its file with --code."
        )

    refuse.__name__ = name
    return refuse
