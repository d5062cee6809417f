"""`Readout`: a policy's features, encodings and outputs at each decision of a backtest."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from btprep.evaluation.backtest import Backtester
from btprep.layers import Features
from btprep.market.panels import Panel, universe_of
from btprep.simulation.cache import FeatureCache
from btprep.strategies.policies.acting import PolicyStrategy


@dataclass(frozen=True, repr=False, eq=False)
class Readout:
    """The inside of a policy over a backtest: tables with a row for each decision, and a portfolio's by symbol.

    Attributes:
        features: each market stream's channels, before any preprocessor.
        encodings: the output of each market stream's encoder.
        probabilities: a column for each position, which for DQN holds its Q value, and NaN where the policy had no
            choice. For a continuous position, the `mean` and `std` of the target before clipping.
        values: the value function, in units of the typical reward in training.
    """

    features: dict[str, pd.DataFrame]
    encodings: dict[str, pd.DataFrame]
    probabilities: pd.DataFrame
    values: pd.Series


def read_out(
    strategy: PolicyStrategy, backtester: Backtester, cache: FeatureCache, panel: Panel, rows: range
) -> Readout:
    """Collect the policy's inputs and outputs for a backtest of these rows."""
    market, streams = backtester.market, strategy.policy.market_streams()
    times = panel.times[len(panel) - len(rows) :: strategy.stride]

    def table(parts: list[pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(parts, axis=1, keys=list(panel.instruments)) if market.portfolio else parts[0]

    def channels(layer: Features) -> pd.DataFrame:
        return table([x.reindex(times) for x in layer.tables_of(cache.universe, universe_of([panel]).frames).values()])

    features = {name: channels(stream.features) for name, stream in streams.items()}
    encoded, steps = backtester.engines.encodings(cache, rows), backtester.engines.extras(cache, rows)
    encodings = {
        name: table([pd.DataFrame(x[:, : stream.encoder_width], times) for x in encoded[name].swapaxes(0, 1)])
        for name, stream in streams.items()
    }
    columns = steps.output.table(market.positions)
    probabilities = [
        pd.DataFrame({name: np.where(forced, np.nan, x[:, position]) for name, x in columns.items()}, times)
        for position, forced in enumerate(steps.observation.forced.T)
    ]
    return Readout(features, encodings, table(probabilities), pd.Series(steps.output.value, times, name="value"))
