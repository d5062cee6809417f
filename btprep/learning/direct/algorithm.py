"""`Direct`, the learner for faint edges: its settings, and the objectives that it ascends."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import tensorflow as tf
from pydantic import Field, field_serializer

from btprep._docstrings import lists_its_fields
from btprep._runtime.settings import Count
from btprep.errors import ConfigError
from btprep.learning.algorithm import Algorithm, NonNegative, Positive, Schedule, TwoOrMore
from btprep.learning.direct.account import running_max
from btprep.market import Market
from btprep.strategies.parts import explained
from btprep.strategies.policies import Policy, SparsePolicy
from btprep.strategies.policies.heads import HeadKind

# Both are in units of the risk of a full position.
LEAST_RISK = 0.1  # added to a ratio's risk, so that the ratio has a gradient at no position and grows with a small one
USUAL_RISK = 0.6  # divides the mean-variance objective, to give it the size of the ratios

StockObjective = Literal["sharpe", "drawdown", "mean_variance"]
FUNCTION = "function"  # the key under which a run saves the name of the user's objective


@lists_its_fields
class Direct(Algorithm):
    """A learner for faint edges, which maximises the net Sharpe ratio itself.

    It fits a `SparsePolicy` in closed form, by a Bayesian regression on thousands of candidate terms. Any other policy
    starts from that regression, as its linear path. Its network then ascends the gradient through the market's rules
    until the held-out score stops improving, and is kept only if it adds to that score.

    Each of `members` copies of the policy learns from all the bars but one block of time, and is backtested on that
    block. If their held-out profit could be luck, or the latest blocks contradict it, the agent holds no position.

    Example:
        agent = bp.Agent(algorithm=bp.Direct(), market=bp.Market(fee=0.0001)).fit(train)
        print(agent.held_out)
    """

    head: ClassVar[HeadKind] = "direct"
    default_steps: ClassVar[int | None] = None
    discount: ClassVar[float] = 1.0  # type: ignore[misc]  # no setting here: every bar counts alike

    objective: StockObjective | Callable[[Any, Any], Any] = "sharpe"
    """What it maximises: net return over its deviation ("sharpe") or over its "drawdown", or "mean_variance". It may
    be your own function of the net returns [B, T] and their mask, as float32 tensors, that gives one number."""
    risk_aversion: Positive = 10.0
    """The "mean_variance" objective is the mean return, less half of this times its variance."""
    discrete: bool = False
    """Round to the market's `positions`. Otherwise it takes any position from the lowest to the highest."""
    least_t: float = 2.0
    """A held-out profit with a lower t-statistic than this could be luck."""
    stay_flat: bool = True
    """Hold no position if the held-out profit could be luck, or has faded."""
    members: Annotated[TwoOrMore, Field(le=64)] = 8
    """The blocks of time, and the copies of the policy that each leave one out."""
    gap: Annotated[int, Field(ge=0)] | None = None
    """The bars on each side of its block that a member also leaves out. By default the warm-up, or 5% of a block."""
    refine: bool | None = None
    """Go on by gradient from a `SparsePolicy`'s regression. By default it does so only for what a regression leaves
    out: another objective, discrete or one-sided positions, funding, or a view of the account."""
    patience: Count = 5
    """It stops after this many rounds in a row without a better held-out score."""
    forecast_weight: NonNegative | None = None
    """The weight of a second loss, the network's error in forecasting the next return, which learns from every bar.
    By default it is 8 for the "sharpe" objective, and 0 for any other."""
    sparsity: NonNegative = 2.0
    """The L1 penalty on a feature's weight, in standard errors of its gradient, so it eases with more bars. A pair of
    features has twice as much, and a network's kernels a quarter."""
    weight_decay: NonNegative = 0.1
    """Each update shrinks the kernels by this times the learning rate, as AdamW does. Biases and periods are spared."""
    learning_rate: NonNegative | Schedule = 1e-2
    """Adam's step size: a number, or a schedule such as { start = 1e-2, end = 1e-3, steps = 2000000 }."""
    layer_rates: dict[str, NonNegative] = Field(default={})
    """Other learning rates for some layers, as in { encoder = 1e-4 }. A key is a layer's name, or "encoder",
    "preprocessor", "core" or "cross_asset". They follow the shape of any schedule."""
    unroll: Annotated[Count, Field(ge=8)] = 256
    """The decisions in a training sequence. The first eighth only settle the position and any memory."""
    batch_size: Count | None = None
    """The sequences in an update. By default they hold a twelfth of the bars, within limits."""
    max_gradient_norm: Positive = 10.0
    """Longer gradients are scaled down to this length."""

    @field_serializer("objective", when_used="json")
    def _by_name(self, objective: Any) -> Any:
        return {FUNCTION: getattr(objective, "__name__", "objective")} if callable(objective) else objective

    def default_policy(self) -> Policy:
        return SparsePolicy()

    def choices(self, market: Market) -> int | None:
        return len(market.positions) if self.discrete else None

    def score(self, returns: tf.Tensor, counted: tf.Tensor, risk: tf.Tensor) -> tf.Tensor:
        """Compute the objective from the net `returns` [B, T] at the steps where `counted` is 1.

        The returns are in units of `risk`, which is the deviation of a full position's.
        """
        if callable(self.objective):
            return self._own_score(tf.cast(returns * risk, tf.float32), tf.cast(counted, tf.float32), returns.dtype)
        weights = counted / tf.maximum(tf.reduce_sum(counted), 1)
        mean = tf.reduce_sum(weights * returns)
        variance = tf.reduce_sum(weights * (returns - mean) ** 2)
        if self.objective == "mean_variance":
            return (mean - self.risk_aversion * risk * variance / 2) / USUAL_RISK
        if self.objective == "drawdown":  # scaled so that, for a random walk, it is about the variance
            equity = tf.cumsum(counted * returns, axis=1)[..., None]
            drawdown = (running_max(tf.nn.relu(equity)) - equity)[..., 0]
            variance = tf.reduce_sum(weights * drawdown**2) * 2 / returns.shape[1]
        return mean / (tf.sqrt(variance + 1e-12) + LEAST_RISK)

    def _own_score(self, returns: tf.Tensor, mask: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        assert callable(self.objective)
        with explained("The objective", "must take the net returns [B, T] and their mask, as tensors, but it fails"):
            score = tf.cast(self.objective(returns, mask), dtype)
        if score.shape.rank:
            raise ConfigError(f"The objective must give one number, but it gives the shape {score.shape}. Average it.")
        return score

    def _is_symmetric(self, market: Market) -> bool:
        """Tell whether a position can be any fraction of a long or a short, and so be in proportion to a score."""
        return min(market.positions) == -max(market.positions) and not self.discrete

    def _refines(self, market: Market, *, sees_account: bool) -> bool:
        """Tell whether the gradient moves the weights that the regression gave."""
        complete = self._seeks_sharpe and self._is_symmetric(market) and not (sees_account or market.funding)
        return not complete if self.refine is None else self.refine

    @property
    def _seeks_sharpe(self) -> bool:
        """Whether its objective is the stock Sharpe ratio, which is what the regression maximises."""
        return self.objective == "sharpe" and type(self).score is Direct.score


def bonus_for_strength(returns: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
    """Return the cube of the mean return, if that is positive.

    A ratio alone would leave much of a strong edge's profit untaken. For a faint edge this is next to nothing.
    """
    return tf.nn.relu(tf.reduce_sum(counted * returns) / tf.maximum(tf.reduce_sum(counted), 1)) ** 3
