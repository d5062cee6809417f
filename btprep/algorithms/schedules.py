"""Settings that change as training goes on."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from btprep.settings import Count, Settings

NonNegative = Annotated[float, Field(ge=0)]


class Schedule(Settings):
    """Moves from `start` to `end` over the agent's first `steps` steps, and then stays there.

    It depends on the agent's count of steps alone, so it carries on across `fit` calls, saves and resumes.
    """

    start: NonNegative
    end: NonNegative
    steps: Count
    shape: Literal["linear", "cosine", "exponential"] = "linear"

    @model_validator(mode="after")
    def _avoid_zero(self) -> Self:
        if self.shape == "exponential" and 0 in (self.start, self.end):
            raise ValueError("An exponential schedule cannot start or end at 0. Use a small number, or another shape.")
        return self

    def __call__(self, step: int) -> float:
        done = min(step / self.steps, 1)
        if self.shape == "exponential":
            return self.start * (self.end / self.start) ** done
        if self.shape == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return self.start * (1 - done) + self.end * done


def value_at(setting: float | Schedule, step: int) -> float:
    return setting(step) if isinstance(setting, Schedule) else setting
