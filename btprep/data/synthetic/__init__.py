"""Markets whose best strategy is known, for checking that an agent learns what is there and nothing else.

Each gives bars that open at the last close, so a decision earns exactly the next bar's return. Rates and volatilities
are per bar. All take the number of `bars` and the `price` to start from or revert to, and the random ones a `seed`.

Those in `processes` give minute bars as one DataFrame, as `read_bars` does. Those in `planted` and `patterns` have
faint edges, and come with the true expected return. `fitted` makes more bars like the user's own.
"""

from btprep.data.synthetic.fitted import block_bootstrap, fit_ornstein_uhlenbeck
from btprep.data.synthetic.patterns import (
    candle,
    chain,
    decay,
    drift,
    flip,
    interaction,
    lead_lag,
    shared,
    threshold,
    time_of_day,
)
from btprep.data.synthetic.planted import (
    Planted,
    factor,
    nothing,
    order_flow,
    regime,
    relative_value,
    reversal,
    trend,
    zigzag,
)
from btprep.data.synthetic.processes import (
    autocorrelated,
    cointegrated,
    geometric_brownian,
    heavy_tails,
    ornstein_uhlenbeck,
    random_walk,
    regime_switching,
    sine,
)

__all__ = [
    "Planted",
    "autocorrelated",
    "block_bootstrap",
    "candle",
    "chain",
    "cointegrated",
    "decay",
    "drift",
    "factor",
    "fit_ornstein_uhlenbeck",
    "flip",
    "geometric_brownian",
    "heavy_tails",
    "interaction",
    "lead_lag",
    "nothing",
    "order_flow",
    "ornstein_uhlenbeck",
    "random_walk",
    "regime",
    "regime_switching",
    "relative_value",
    "reversal",
    "shared",
    "sine",
    "threshold",
    "time_of_day",
    "trend",
    "zigzag",
]
