"""Tells which function names in a saved layer or policy meant btprep's own layers, in any release."""

from collections.abc import Mapping
from typing import Any

KEY = "builtin_functions"  # in a Keras config

# Up to 0.2.0 no user's layer could take these names, so a config listed only the others, under this key.
EARLIER_KEY = "stock_functions"
UNLISTED = frozenset(
    """
    abs adx atr bank_diff beta bollinger candle clip corr diff ema ewvar ewzscore ffill fracdiff garman_klass
    lag log log_returns macd max min minmax obv parkinson rank returns rsi signed_log slope sma squash standardise
    std stochastic time_of_day time_of_week timeframe var volscale vwap wavelet wilder wma zscore
    """.split()  # noqa: SIM905
)


def builtin_functions_in(config: Mapping[str, Any]) -> set[str]:
    """Return the names that meant btprep's own layers when this config was saved."""
    return set(config[KEY]) if KEY in config else {*config.get(EARLIER_KEY, ()), *UNLISTED}
