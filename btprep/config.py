"""Config files: reading TOML, making the agent that it describes, and writing a template of it."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from btprep._runtime.plugins import Named
from btprep._runtime.settings import Settings
from btprep.data import ReadOptions
from btprep.data.io.delimited import encoding_of
from btprep.errors import ConfigError
from btprep.market import Market
from btprep.market.settings import market_from

if TYPE_CHECKING:
    from btprep.agent import Agent

MAX_BYTES = 1_000_000

Table = dict[str, Any]
Whole = Annotated[int, Field(ge=0)]


class Config(Settings, title="The config"):
    """The contents of a config file: the options of `read_bars`, and the arguments of the agent's parts.

    A table stays as written until it is needed, since checking some of them loads TensorFlow.
    """

    seed: Whole = 0
    """The same seed, settings and bars give the same weights."""
    steps: Whole | None = None
    """How long to train, over all environments: by default 300000. For Direct it is a cap, and by default none."""
    test: Any = 0.2
    """The bars held out at the end: a fraction (0 for none), a date, or a duration such as "90D"."""
    validation: Any = 0
    """The bars before those, given in the same way, on which the best checkpoint is chosen. With 0 the last is kept."""
    data: Table = Field(default_factory=dict)
    policy: Table = Field(default_factory=dict)
    market: Table = Field(default_factory=dict)
    algorithm: Table = Field(default_factory=dict)
    workers: Table = Field(default_factory=dict)


def read_config(path: Path) -> Config:
    """Read and check a TOML config file."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}. `btprep init` writes one.") from error
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"The config {path} is over {MAX_BYTES:,} bytes long. Check that it is the file you meant.")
    text = raw.decode(encoding_of(raw), "replace").removeprefix("\ufeff")
    try:
        tables = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"The config {path} is not valid TOML: {error}. `btprep init` shows the form.") from error
    for key in [key for key in tables if key not in Config.model_fields]:
        for table, kinds in _tables().items():
            if any(key in kind.model_fields for kind in kinds):
                raise ConfigError(f"In the config {path}, {key} belongs under [{table}].")
    return Config(**tables)


def make_agent(config: Config, pretrained: "Agent | None" = None, code: Named | None = None) -> "Agent":
    """Make the agent that a config describes.

    The new agent takes a `pretrained` agent's policy, and its settings wherever the config gives none.

    `code` holds the user's own classes and functions, which the config may name.
    """
    from btprep._runtime.randomness import keras_seeded
    from btprep.agent import Agent
    from btprep.learning.registry import algorithm_from, algorithm_table
    from btprep.learning.workers.pool import Workers
    from btprep.strategies.policies.tables import design_of, policy_from

    code, inherited = dict(code or {}), dict[str, Table]()
    if pretrained:
        inherited = {name: getattr(pretrained, name).model_dump() for name in ("market", "workers")}
        inherited["algorithm"] = algorithm_table(pretrained.algorithm)
        code.setdefault(inherited["algorithm"]["name"], type(pretrained.algorithm))

    def table(name: str) -> Table:
        given, usual = getattr(config, name), inherited.get(name, {})
        return usual | given if given.get("name") in (None, usual.get("name")) else given

    market = market_from(table("market"), code)
    algorithm = algorithm_from(table("algorithm"), code) if table("algorithm") else None
    workers = Workers(**table("workers")) if table("workers") else None
    with keras_seeded(config.seed):  # a user's function may build its model at once
        policy = policy_from(config.policy, code) if config.policy else None
    if pretrained and policy is not None and design_of(policy) != design_of(pretrained.policy):
        raise ConfigError(
            "The config's [policy] differs from that of the run whose weights it would start from. "
            "Leave the table out to use that run's."
        )
    return Agent(pretrained.policy if pretrained else policy, market, algorithm, workers, seed=config.seed)


def template() -> str:
    """Return the text of a config with every setting at its default, under its description."""
    from btprep.learning.registry import ALGORITHMS
    from btprep.strategies.policies.tables import BUILT_IN

    lines = ["# Use it with `btprep train DATA --config FILE`. Any key may be left out.", "", *_lines_of(Config)]
    for table, kinds in _tables().items():
        is_set = table == "market"  # elsewhere, a key set to its default can still change the choice of learner
        lines += ["", f"{'# ' * ('.' in table)}[{table}]"]
        if names := [json.dumps(name) for name in BUILT_IN.get(table.rpartition(".")[2], ())]:
            lines += [
                f"# {', '.join(names)}, a name that a package offers, or one from --code.",
                f"# name = {names[0]}",
            ]
        if table == "policy":
            lines += [
                '# With this table empty, Direct trains name = "sparse".',
                '# For a rule, write name = "rule", and add one such as expression = "sign(diff(close))".',
            ]
        if table == "algorithm":
            lines += ["# Left empty, it is Direct. These keys are PPO's, and the other learners' end this file."]
        lines += [line for kind in kinds for line in _lines_of(kind, commented=not is_set)]
    for kind in list(ALGORITHMS.values())[1:]:
        lines += ["", f"# For {kind.__name__}, put these under [algorithm].", *_lines_of(kind, commented=True)]
    return "\n".join(lines) + "\n"


def _tables() -> Mapping[str, list[type[Settings]]]:
    """Return the settings classes whose fields go in each table."""
    from btprep.encoders.causal_conv import CausalConvSettings
    from btprep.learning.auxiliary import Auxiliary
    from btprep.learning.ppo import PPO
    from btprep.learning.workers.pool import Workers
    from btprep.strategies.policies.settings import CellSettings, PolicySettings, StreamSettings

    return {
        "data": [ReadOptions],
        "policy": [StreamSettings, CellSettings, PolicySettings],
        "policy.encoder": [CausalConvSettings],
        "market": [Market],
        "algorithm": [PPO],
        "algorithm.auxiliary": [Auxiliary],
        "workers": [Workers],
    }


def _lines_of(kind: type[Settings], *, commented: bool = False) -> Iterator[str]:
    for key, field in sorted(kind.model_fields.items(), key=lambda item: item[0] != "name"):
        if field.description and f"algorithm.{key}" not in _tables():  # such a key has a table of its own
            yield f"# {' '.join(field.description.split())}"
            value = field.get_default(call_default_factory=True)
            line = f"{key} =" if value is None else f"{key} = {_as_toml(value)}"
            yield f"# {line}" if commented or value is None else line


def _as_toml(value: Any) -> str:
    if isinstance(value, Settings):
        return f"{{ {', '.join(f'{key} = {_as_toml(inner)}' for key, inner in value)} }}"
    return json.dumps(value)
