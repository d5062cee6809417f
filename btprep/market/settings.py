"""What may be traded, at what cost, and for how long."""

from typing import Annotated

from pydantic import Field, field_validator

from btprep.settings import Count, Settings

Cost = Annotated[float, Field(ge=0, lt=1)]


class Market(Settings):
    """A position chosen at a bar's close is sized there and filled at the next bar's open."""

    positions: tuple[Annotated[float, Field(ge=-100, le=100)], ...] = (-1.0, 0.0, 1.0)
    """The targets to choose from, as fractions of equity. Negative is short."""
    continuous: bool = False
    """Allow any target from the lowest of `positions` to the highest."""
    fee: Cost = 0.0001
    """The share of each fill's value that is paid as commission."""
    slippage: Cost = 0.0
    """The share by which a fill is worse than the open, up to the bar's high or low."""
    cash: Annotated[float, Field(gt=0)] = 100_000.0
    """The equity at the start."""
    episode_bars: Count = 1024
    """The length of a training episode. A backtest is always one episode."""
    ruin: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Once equity falls to this share of the starting cash, the position is closed and trading ends."""

    @property
    def choices(self) -> int | None:
        """How many targets there are to choose from, unless they are continuous."""
        return None if self.continuous else len(self.positions)

    @field_validator("positions")
    @classmethod
    def _offer_a_choice(cls, positions: tuple[float, ...]) -> tuple[float, ...]:
        if len(positions) < 2 or len(set(positions)) < len(positions):
            raise ValueError(f"positions is {list(positions)}, but needs two or more values, each once, as in [0, 1].")
        return positions
