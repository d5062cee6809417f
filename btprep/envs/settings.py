"""The arguments that all the environments share."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from btprep._runtime.settings import Settings, Window
from btprep.market import Market

RAW_WINDOW = 128

Names = Annotated[tuple[str, ...], BeforeValidator(lambda x: (x,) if isinstance(x, str) else x), Field(min_length=1)]


class EnvSettings(Settings, title="The environment"):
    """The keyword arguments of `gymnasium.make`, other than the bars, for any of btprep's environments."""

    market: Market = Market()
    window: Window | None = None
    """The bars in an observation: by default 128 raw bars, or the features of 1."""
    columns: Names | None = None
    """The columns of a raw observation. Another instrument's is written as "eth.close"."""
    features: Any = None
    """Observe these in place of raw bars: expressions, a `Features` layer, or True for a default set."""
    warmup: Annotated[int, Field(ge=0, strict=True)] = 0
    """At least this many bars pass before the first decision."""
    render_mode: Literal["rgb_array"] | None = None

    @property
    def raw(self) -> bool:
        return self.features is None or self.features is False

    @property
    def rows(self) -> int:
        return self.window or (RAW_WINDOW if self.raw else 1)
