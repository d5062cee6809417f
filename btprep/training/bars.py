"""From bars to a place to train in: the checks, what must be fitted, and what is worth a warning."""

import warnings

from btprep.data.aligning import Instruments, borrowable
from btprep.errors import BtprepWarning
from btprep.layers.scales import warn_of_bad_scales
from btprep.market import Market
from btprep.market.checks import require_a_choice
from btprep.market.tape import Tape, available_columns, traded_symbols
from btprep.policies import Policy, Stream
from btprep.policies.sources import IndexedSource, require_columns, tapes_for
from btprep.timers import timer
from btprep.training import checks
from btprep.training.familiar import Familiar
from btprep.training.parts import Parts


def meet_bars(parts: Parts, bars: Instruments) -> None:
    """Build the policy for the first bars that it sees, and check that it suits any later ones."""
    policy, market = parts.policy, parts.market
    available = available_columns(market, bars)
    if not policy.built:
        parts.build(available, market.choices)
    checks.check_actions(policy, market)
    checks.check_head(policy, parts.algorithm)
    require_columns(policy, available)


def traded(market: Market, bars: Instruments) -> Instruments:
    return {symbol: bars[symbol] for symbol in traded_symbols(market, bars)}


def familiar_with(market: Market, bars: Instruments) -> Familiar:
    held = traded(market, bars)
    return Familiar.of(held.values(), symbols=held)


def tapes_to_train_on(parts: Parts, bars: Instruments) -> list[Tape]:
    policy, market, algorithm, workers, _ = parts
    tapes = tapes_for(policy, market, bars)
    checks.check_enough_bars(policy, algorithm, market, tapes)
    checks.check_round_fits(policy, algorithm, workers, market, tapes)
    require_a_choice(market, tapes)
    return tapes


@timer("preprocessing")
def training_source(policy: Policy, market: Market, bars: Instruments, tapes: list[Tape]) -> IndexedSource:
    views = [view for tape in tapes for view in tape.views]
    for stream in policy.market_streams().values():
        stream.features.adapt(views)
    source = IndexedSource(policy, bars, market)
    for stream in policy.streams.values():
        if isinstance(stream, Stream) and stream.preprocessor is None:  # a preprocessor may be there to scale
            warn_of_bad_scales(stream.features, max(views, key=len))
    if market.pair:
        _warn_of_one_leg(policy, tapes[0].instruments)
    return source


def _warn_of_one_leg(policy: Policy, legs: Instruments) -> None:
    first, second = legs
    names = [name for name, (symbol, _) in borrowable(legs).items() if symbol == second]
    if names and not set(names) & set(policy.columns_read):
        warnings.warn(
            f"The features read only {first}, the pair's first leg, so the policy cannot see the spread. Name the "
            f'other too, as in "zscore(close - 1.5 * {names[0].partition(".")[0]}.close, 256)".',
            BtprepWarning,
            stacklevel=2,
        )
