"""The verdict: whether a result can be told from luck.

An edge needs two things, each by more than its interval: a profit after costs, beyond what cash earned, and a lead over
random timing. The first alone may be the market's drift, and the second alone may not pay for its trades.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field
from numbers import Integral, Real
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
import pandas as pd

from btprep.errors import ConfigError, counted
from btprep.evaluation.breakdown import Breakdown, break_down, lead_by_bar, untimed_gain
from btprep.evaluation.record import BacktestRecord, targets_of
from btprep.evaluation.wording import costs_in_words, percent, strict
from btprep.market import Column, Market

N_BLOCKS = 30  # blocks of consecutive bars for the standard error. It is also the fewest bars to judge.
MAX_TRIALS, MAX_CONFIDENCE = 1_000_000, 0.999999
MIN_EQUITY = 1e-12  # the fraction of its equity that a wiped-out account keeps, so that it has a logarithm
MAX_SENTENCES = 3  # printed on look-ahead, and of the caveats. The summary has them all.
MIN_TILT = 0.25  # the mean net exposure, as a fraction of the gross, from which a strategy counts as long or short

Finding = Literal["edge", "luck", "loss", "ruin", "idle", "passive", "few_bars", "trained_on", "look_ahead"]


@dataclass(frozen=True)
class Estimate:
    """A return over the whole test, 0.05 being 5%, and its interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, repr=False)
class Verdict:
    """Whether a backtest shows an edge, on the bars tested and no others.

    It prints as a sentence, followed by the costs that it assumed and by anything that is known against the result.

    An edge is a return after costs whose interval is wholly above that of cash, and a lead over random timing whose
    interval is wholly above 0.

    Attributes:
        finding: "edge"; "luck" if it cannot be told from that; "loss" or "ruin"; or why it cannot be judged: "idle",
            "passive", "few_bars", "trained_on" or "look_ahead".
        total_return: the return after costs, as its `value` and the `low` and `high` of its interval. 0.05 is 5%.
        lead: the same for the lead over random timing.
        cash_return: what an account that never traded would have returned. It is 0 without a `cash_rate`.
        unseen_loss: the loss on one bar that would undo the return, if it came as often as it could without showing in
            these bars. The intervals do not allow for such a loss, since no test can. NaN if there was no gain.
        confidence: that of the intervals, such as 0.95.
        trials: how many settings were tried. The intervals are wide enough to hold for all of them at once.
        trained_on: the fraction of the bars that the agent trained or was validated on.
        bars: how many were judged.
        backtests: how many were pooled. The estimates are their geometric means.
        costs: the market's setting for each cost.
        default_costs: the names of those that have their default value.
        look_ahead: a sentence for each thing that seems to use the future. `Market.trusted` overrules it.
        caveats: a sentence for anything else that may make the result misleading.
    """

    finding: Finding
    total_return: Estimate
    lead: Estimate
    cash_return: float
    unseen_loss: float
    confidence: float
    trials: int
    trained_on: float
    bars: int
    backtests: int
    costs: Mapping[str, Any] = field(hash=False)
    default_costs: tuple[str, ...]
    look_ahead: tuple[str, ...]
    caveats: tuple[str, ...]

    @property
    def edge(self) -> bool:
        """Whether the finding is "edge"."""
        return self.finding == "edge"

    @property
    def headline(self) -> str:
        """The sentence's first few words."""
        return str(self).partition(":")[0]

    def summary(self) -> dict[str, Any]:
        """Gather the sentence and the figures.

        Returns:
            A dict that is ready for JSON.
        """
        return strict({"sentence": str(self), "edge": self.edge, **asdict(self)})

    @property
    def sentences(self) -> list[str]:
        """The sentences that are printed: the finding, what is known against the result, and the costs."""
        judged = self.finding not in ("trained_on", "look_ahead", "idle")  # no cost would change those findings
        costs = [costs_in_words(self.costs, self.default_costs)] if judged else []
        cash = [f"Cash alone returned {percent(self.cash_return)}."] if judged and self.cash_return else []
        loss = percent(self.unseen_loss, sign="")
        rare = [f"Sudden losses of {loss}, too rare to have shown in {self.bars:,} bars, would undo it."] * self.edge
        doubts = [*rare, *_first_few(self.look_ahead), *_first_few(self.caveats)]
        return [self._finding_in_words(), *cash, *doubts, *costs]

    def __repr__(self) -> str:
        return " ".join(self.sentences)

    def _finding_in_words(self) -> str:
        who = "the agent returned" if self.backtests == 1 else f"the {self.backtests:,} backtests averaged"
        outcome = f"{who} {percent(self.total_return.value)} after costs"
        in_full = outcome + self._interval(self.total_return)
        match self.finding:
            case "edge":
                return f"An edge on these bars: {in_full} and beat random timing, both by more than luck explains."
            case "luck" if self.total_return.low > self.cash_return:
                lead = percent(self.lead.value) + self._interval(self.lead)
                return f"Cannot be told from luck: {outcome}, but the lead over random timing was {lead}."
            case "luck":
                return f"Cannot be told from luck: {in_full}."
            case "loss":
                shortfall = "lag behind cash" if self.cash_return else "loss"
                return f"No edge: {in_full}, a {shortfall} too steady to be bad luck."
            case "ruin":
                return f"No edge: {'the' if self.backtests == 1 else 'an'} account was ruined."
            case "idle":
                return "Nothing to judge: the agent never traded."
            case "passive":
                return f"No timing to judge: {in_full} by holding one position throughout."
            case "few_bars":
                return f"Too few bars to judge: {outcome} in {counted(self.bars, 'bar')}, and it takes over {N_BLOCKS}."
            case "trained_on":
                part = "all" if self.trained_on == 1 else percent(self.trained_on, sign="")
                return f"Not a fair test: {in_full}, but {part} of these bars were trained on."
            case "look_ahead":
                return f"Not a fair test: {outcome}, but by what seems to be look-ahead."

    def _interval(self, estimate: Estimate) -> str:
        if np.isnan(estimate.low):
            return ""
        allowance = f", allowing for {self.trials:,} settings tried" if self.trials > 1 else ""
        return f" ({100 * self.confidence:g}% interval {percent(estimate.low)} to {percent(estimate.high)}{allowance})"


def _first_few(sentences: Sequence[str]) -> list[str]:
    more = len(sentences) - MAX_SENTENCES
    return [*sentences[:MAX_SENTENCES], *([f"The verdict's summary has {more:,} more like these."] if more > 0 else [])]


def judge(results: Sequence[BacktestRecord], *, trials: int | None = None, confidence: float = 0.95) -> Verdict:
    """Give one verdict on several seeds or symbols. They are pooled by time, so common luck counts only once."""
    trials = max(result.trials for result in results) if trials is None else trials
    width = _standard_errors_for(confidence, trials)
    breakdowns = [break_down(result) for result in results]
    terms = pd.concat(map(_log_return_terms, results, breakdowns)).groupby(level=0).sum() / len(results)
    excess, lead = (_estimate(terms[name].to_numpy(), width) for name in ("excess", "lead"))
    cash = float(np.expm1(terms["cash"].sum()))
    seen, look_ahead = fraction_trained_on(results), unique_sentences(results, "look_ahead")
    findings: dict[Finding, bool] = {  # the first that holds
        "trained_on": seen > 0,
        "look_ahead": bool(look_ahead),
        "ruin": any(result.ruined_at is not None for result in results),
        "few_bars": len(terms) < N_BLOCKS,
        "idle": not any(len(result.trades) for result in results),
        "passive": all(map(_holds_one_position, results)),
        "loss": excess.high < 0,
        "edge": excess.low > 0 and lead.low > 0,
        "luck": True,
    }
    finding = next(name for name, holds in findings.items() if holds)
    tilt = _tilt_in_words(breakdowns, terms["lead"].sum()) if finding in ("edge", "luck") and excess.value > 0 else ()
    costs, defaults = results[0].market.cost_settings, Market().cost_settings
    return Verdict(
        finding=finding,
        total_return=Estimate(*(x + cash + x * cash for x in astuple(excess))),
        lead=lead,
        cash_return=cash,
        unseen_loss=_unseen_loss(terms["excess"].sum(), confidence),
        confidence=float(confidence),
        trials=int(trials),
        trained_on=seen,
        bars=len(terms) + 1,
        backtests=len(results),
        costs=costs | ({"spread": _default_spread(results)} if costs["spread"] is None else {}),
        default_costs=tuple(name for name, value in costs.items() if value == defaults[name]),
        look_ahead=look_ahead,
        caveats=(*tilt, *unique_sentences(results, "caveats")),
    )


def _default_spread(results: Sequence[BacktestRecord]) -> dict[str, Any] | float:
    """Return the setting that an unset spread came to: the bars' own column if they have one, and otherwise 0."""
    paid = any(result.costs["spread"].any() for result in results if "spread" in result.costs)
    return Column(name="spread").model_dump() if paid else 0.0


def unique_sentences(results: Sequence[BacktestRecord], name: str) -> tuple[str, ...]:
    """Gather the sentences that the results have in the field of this name, each once."""
    return tuple(dict.fromkeys(text for result in results for text in getattr(result, name)))


def lead_over(equity: np.ndarray, other: np.ndarray) -> Estimate:
    """Estimate by how much one equity curve outgrew another on the same bars, with a 95% interval.

    The returns are paired bar by bar, so luck that is common to both does not widen the interval.
    """
    return _estimate(_log_returns(equity) - _log_returns(other), _standard_errors_for(0.95, trials=1))


def fraction_trained_on(results: Sequence[BacktestRecord]) -> float:
    return float(np.average([x.trained_on for x in results], weights=[len(x.frame) for x in results]))


def _standard_error(terms: np.ndarray) -> float:
    """Return the standard error of the terms' sum: the larger of the estimates from single bars and from blocks.

    Neither assumes a steady volatility, and the blocks allow for luck that lasts for many bars.
    """
    if len(terms) < N_BLOCKS:
        return np.nan
    single = terms - terms.mean()
    blocks = np.add.reduceat(single, np.arange(N_BLOCKS) * len(terms) // N_BLOCKS)
    return max(np.sqrt(len(x)) * x.std(ddof=1) for x in (single, blocks))


def _log_return_terms(result: BacktestRecord, bars: Breakdown) -> pd.DataFrame:
    """Return each bar's contribution to the log return of cash, to the excess over cash, and to the lead."""
    net, cash = _log_returns(result.frame["equity"].to_numpy()), np.log1p(bars.risk_free)
    return pd.DataFrame({"cash": cash, "excess": net - cash, "lead": lead_by_bar(bars)}, result.frame.index[1:])


def _unseen_loss(log_return: float, confidence: float) -> float:
    """Apply the rule of three: at 95% confidence, an event unseen in N bars may still occur 3 times in N bars."""
    return float(-np.expm1(log_return / np.log(1 - confidence))) if log_return > 0 else np.nan


def _tilt_in_words(breakdowns: Sequence[Breakdown], lead: float) -> Iterator[str]:
    """Yield a caveat if most of the gain came from simply being long, or short, while prices went that way."""
    net, gross = np.mean([(bars.net_exposure.mean(), bars.exposure.mean()) for bars in breakdowns], axis=0)
    gain = np.mean([sum(piece.weights @ piece.moves for piece in bars.pieces) for bars in breakdowns])
    # The lead must agree, since in hindsight a trend rule's mean position has gone the way of the prices.
    if gain <= max(2 * lead, 0) or abs(net) <= MIN_TILT * gross:
        return
    if (untimed := np.mean([untimed_gain(bars) for bars in breakdowns]) / gain) > 0.5:
        side, made = "long" if net > 0 else "short", "more than" if untimed > 1 else f"{untimed:.0%} of"
        yield (
            f"The result is mostly that of being {side}: holding its mean position, {abs(net):.0%} {side}, throughout "
            f"would have made {made} its gain before costs."
        )


def _log_returns(equity: np.ndarray) -> np.ndarray:
    return np.diff(np.log(np.maximum(equity, MIN_EQUITY * equity[0])))


def _estimate(terms: np.ndarray, width: float) -> Estimate:
    """Compound the sum of some terms, with an interval of `width` standard errors that is wider where jumps lie.

    A test that met fewer jumps than usual shows both too good a sum and too small an error. So, as in Wilson's
    interval for a count, each end has the variance that it would imply: margin**2 = width**2 * (variance + jump *
    margin), where `jump` is the third moment over the second.
    """
    total, error = terms.sum(), _standard_error(terms)
    centred = terms - total / max(len(terms), 1)
    jump = (centred**3).sum() / ((centred**2).sum() or 1)
    extra = width**2 / 2 * np.maximum([-jump, jump], 0)
    below, above = extra + np.hypot(extra, width * error)
    with np.errstate(over="ignore"):
        return Estimate(*np.expm1([total, total - below, total + above]).tolist())


def _holds_one_position(result: BacktestRecord) -> bool:
    filled = targets_of(result).iloc[:-1]
    return bool((filled.nunique() <= 1).all())


def _standard_errors_for(confidence: float, trials: int) -> float:
    """Return an interval's half width in standard errors, with Bonferroni's correction for the trials."""
    if not isinstance(confidence, Real) or not 0.5 <= confidence <= MAX_CONFIDENCE:
        raise ConfigError(f"confidence is {confidence!r}, but must be from 0.5 to {MAX_CONFIDENCE}. Try 0.95.")
    if not isinstance(trials, Integral) or not 1 <= trials <= MAX_TRIALS:
        raise ConfigError(f"trials is {trials!r}, but must be the number of settings tried, from 1 to {MAX_TRIALS:,}.")
    return -NormalDist().inv_cdf((1 - confidence) / (2 * trials))
