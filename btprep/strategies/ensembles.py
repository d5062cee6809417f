"""An ensemble: several strategies whose positions are averaged, each trading an account of its own on paper."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

import keras
import numpy as np
import pandas as pd
from pydantic import Field
from tensorflow.experimental import numpy as tnp

from btprep._runtime.graphs import tree_where
from btprep._runtime.settings import Settings
from btprep.data.instruments import Universe
from btprep.data.schema import DataFingerprint, with_fingerprints
from btprep.errors import ConfigError
from btprep.market import Market
from btprep.market.broker import settle
from btprep.market.orders import is_choosing
from btprep.market.sizing import limited
from btprep.market.state import Array, first_leg
from btprep.strategies.model import StrategyModel, as_strategy
from btprep.strategies.parts import acceptable
from btprep.strategies.strategy import (
    Decision,
    Observation,
    RolloutState,
    State,
    StepInputs,
    StrategyProtocol,
    initial_state,
    step,
)


class EnsembleSettings(Settings, title="The ensemble"):
    weights: tuple[Annotated[float, Field(ge=0)], ...]


@keras.saving.register_keras_serializable(package="btprep")
class Ensemble(StrategyModel):
    """A policy whose position is the weighted mean of its members' positions, before leverage and stops.

    A member keeps the `positions` and `decide_every` of its own market. Every other rule and cost is that of the
    ensemble's market, under which each member trades a paper account, so that it has an account to observe.

    Args:
        members: agents, or rules, forecasters and ensembles on their own. `Agent.fit` trains each of them.
        weights: one for each member, 0 or more. They are equal by default, and need not add up to 1.

    Example:
        trend = bp.Rule("sign(ema(close, 12) - ema(close, 48))")
        both = bp.Agent(bp.Ensemble([trend, agent], weights=[1, 3]), bp.Market(fee=0.0005))
    """

    def __init__(self, members: Sequence[Any], weights: Sequence[float] | None = None, **kwargs: Any) -> None:
        super().__init__(**{"name": "ensemble"} | kwargs)
        if isinstance(members, str) or not isinstance(members, Sequence) or not members:
            raise ConfigError(f"An ensemble takes a list of one or more agents, not {members!r:.200}.")
        self.settings = EnsembleSettings(weights=[1] * len(members) if weights is None else weights)
        if len(self.settings.weights) != len(members) or not sum(self.settings.weights):
            raise ConfigError(f"weights is {weights!r:.200}, but must be {len(members):,} numbers, not all 0.")
        self.members = [getattr(member, "policy", member) for member in members]
        for member, model in zip(members, self.members, strict=True):
            if not isinstance(model, StrategyModel) or (member is model and model._needs_learner):
                raise ConfigError(
                    f"An ensemble's member is {member!r:.200}, but must be an Agent, Rule, Strategy, Forecaster or "
                    "Ensemble."
                )
        agents = [None if member is model else member for member, model in zip(members, self.members, strict=True)]
        markets = [own_settings(agent.market) if agent else {} for agent in agents]
        self._unsaved = SimpleNamespace(agents=agents, markets=markets, learnt_from=())  # which Keras does not track

    @property
    def built(self) -> bool:
        """Whether every member is built. A member's own agent may build it at any time, and Keras does on loading."""
        return all(model.built for model in getattr(self, "members", ()))

    @built.setter
    def built(self, _: bool) -> None:
        """Ignore the value, which Keras sets on every layer."""

    @property
    def agents(self) -> list[Any]:
        """The agent that trains each member, or None for a member that was given without one, or was loaded."""
        return self._unsaved.agents

    @property
    def learnt_from(self) -> tuple[DataFingerprint, ...]:
        of_members = (each for member in self.members for each in member.learnt_from)
        return with_fingerprints([*self._unsaved.learnt_from, *of_members], ())

    @learnt_from.setter
    def learnt_from(self, fingerprints: tuple[DataFingerprint, ...]) -> None:
        self._unsaved.learnt_from = fingerprints

    def markets(self, market: Market) -> list[Market]:
        """Return the market that each member trades in, when the ensemble trades in `market`."""
        return [Market(**dict(market) | own) for own in self._unsaved.markets]

    def summary(self) -> None:
        for number, (member, weight) in enumerate(zip(self.members, self.settings.weights, strict=True)):
            print(f"Member {number}, with a weight of {weight:g}:")
            member.summary()

    def __str__(self) -> str:
        pairs = zip(self.settings.weights, self.members, strict=True)
        return f"Ensemble of {'; '.join(f'{weight:g} x ({member})' for weight, member in pairs)}"

    def _knows_bars_from(self, moment: float) -> bool:
        return super()._knows_bars_from(moment) or any(member._knows_bars_from(moment) for member in self.members)

    def _start_afresh(self) -> None:
        for member in self.members:
            member._start_afresh()

    def _with_present_members(self) -> "Ensemble":
        """Return the ensemble, or a new one if any member's agent has since taken another policy."""
        pairs = list(zip(self.agents, self.members, strict=True))
        if all(agent.policy is model for agent, model in pairs if agent):
            return self
        return Ensemble([agent or model for agent, model in pairs], self.settings.weights, name=self.name)

    def get_config(self) -> dict[str, Any]:
        members = {"members": list(self.members), "markets": self._unsaved.markets}
        return {"name": self.name, **members, "weights": list(self.settings.weights)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Ensemble":
        config = keras.saving.deserialize_keras_object(acceptable(config))
        markets = config.pop("markets")
        ensemble = cls([SimpleNamespace(policy=model, market=Market()) for model in config.pop("members")], **config)
        ensemble._unsaved.agents, ensemble._unsaved.markets = [None] * len(markets), markets
        return ensemble


class PaperState(NamedTuple):
    """The state of one member of an ensemble. Traders' saved states hold these fields in this order."""

    state: RolloutState
    position: Array  # [B, P] its last choice, which stands until its next
    opened: Array  # [B, 1] bool: its account has placed a first order, so later bars settle it


@as_strategy.register(Ensemble)
class EnsembleStrategy(StrategyProtocol):
    """Steps each member on paper at every bar, and holds the weighted mean of their choices."""

    def __init__(self, ensemble: Ensemble, market: Market) -> None:
        self.model, weights = ensemble, ensemble.settings.weights
        pairs = zip(ensemble.members, ensemble.markets(market), strict=True)
        self._members = {f"member {n}": (as_strategy(model, own), own) for n, (model, own) in enumerate(pairs)}
        self._weights = [weight / sum(weights) for weight in weights]
        strategies = {key: strategy for key, (strategy, _) in self._members.items()}
        self.inputs = {f"{key}, {name}": x for key, each in strategies.items() for name, x in each.inputs.items()}
        self.xla, self.static = all(x.xla for x in strategies.values()), any(x.static for x in strategies.values())

    def initial_state(self, batch_size: int, positions: int) -> State:
        flat, no = np.zeros((batch_size, positions)), np.zeros((batch_size, 1), bool)
        return {
            key: PaperState(initial_state(strategy, market, batch_size, positions * market.legs), flat, no)
            for key, (strategy, market) in self._members.items()
        }

    def decide(self, observation: Observation, state: State) -> Decision:
        after = {key: self._step_on_paper(key, observation, state[key]) for key in self._members}
        return Decision(sum(w * x.position for w, x in zip(self._weights, after.values(), strict=True)), after)

    def _step_on_paper(self, key: str, observation: Observation, paper: PaperState) -> PaperState:
        (strategy, market), bar, before = self._members[key], observation.bar, paper.state
        account = tree_where(tnp, paper.opened, settle(tnp, market, before.account, bar).after, before.account)
        encodings = {name: observation.encodings[f"{key}, {name}"] for name in strategy.inputs}
        after, decision = step(strategy, market, before._replace(account=account), StepInputs(encodings, bar))
        standing = tnp.where(first_leg(market, bar.in_hours), paper.position, 0)
        position = tnp.where(is_choosing(market, account, bar), limited(tnp, market, decision.position), standing)
        return PaperState(after, position, tnp.ones_like(paper.opened))

    @property
    def design(self) -> Any:
        members = self._members.values()
        return [self._weights, *([x.design, own_settings(market)] for x, market in members)]

    def features_shown(self, universe: Universe, symbol: str, rows: int) -> dict[str, pd.DataFrame]:
        shown = {key: strategy.features_shown(universe, symbol, rows) for key, (strategy, _) in self._members.items()}
        return {f"{key}, {name}": table for key, tables in shown.items() for name, table in tables.items()}


def own_settings(market: Market) -> dict[str, Any]:
    """Return, as JSON, the settings that a member keeps from its own market: those that define its actions."""
    return market.model_dump(mode="json", include={"positions", "continuous", "decide_every"})
