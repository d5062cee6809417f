"""A policy from a config's tables, in which every Keras object is a name and its arguments."""

from collections.abc import Callable
from typing import Any

import keras

from btprep._runtime.plugins import Named, find
from btprep._runtime.settings import arguments_of, refuse_unknown
from btprep.encoders import CausalConv
from btprep.encoders.series import LastBar
from btprep.errors import ConfigError
from btprep.strategies.parts import explained
from btprep.strategies.policies import AccountStream, FeedForwardPolicy, Policy, RecurrentPolicy, SparsePolicy, Stream
from btprep.strategies.rules import Rule

BUILT_IN: dict[str, Named] = {  # the first of each is the default
    "policy": {"recurrent": RecurrentPolicy, "feed_forward": FeedForwardPolicy},
    "encoder": {"causal_conv": CausalConv},
    "cross_asset": {},
    "preprocessor": {},
}
# After the first release, so a user's own of the same name wins.
ADDED: dict[str, Named] = {"policy": {"rule": Rule, "sparse": SparsePolicy}, "encoder": {"none": LastBar}}


def policy_from(table: dict[str, Any], code: Named) -> Policy:
    """Make a policy from its table. `code` has the classes of the user's own file, by name."""
    return _part("policy", table, code)


def design_of(policy: Policy) -> Any:
    """Return a policy's config without names and shapes, so that two policies of one design compare equal."""

    def strip(x: Any) -> Any:
        if isinstance(x, dict):
            incidental = "name", "build_config", "compile_config", "shared_object_id", "module"
            return {key: strip(value) for key, value in x.items() if key not in incidental}
        return list(map(strip, x)) if isinstance(x, list | tuple) else x

    return strip(keras.saving.serialize_keras_object(policy))


def _part(role: str, table: object, code: Named) -> Any:
    arguments = {"name": table} if isinstance(table, str) else _as_table(role, table)
    if "name" not in arguments and not BUILT_IN[role]:
        raise ConfigError(
            f'The {role} needs a name, as in {{ name = "MyLayer" }}, of a class in the file given to --code.'
        )
    name = str(arguments.pop("name", None) or next(iter(BUILT_IN[role]), ""))
    make = find(role, name, {**ADDED.get(role, {}), **code, **BUILT_IN[role]})
    return _call(make, arguments, code, f"The {role} {name!r}")


def _stream(name: str, table: object, code: Named) -> Stream | AccountStream:
    arguments = _as_table(f"The stream {name!r}", table)
    return _call(AccountStream if "series" in arguments else Stream, arguments, code, f"The stream {name!r}")


def _call(make: Callable[..., Any], arguments: dict[str, Any], code: Named, owner: str) -> Any:
    refuse_unknown(arguments, arguments_of(make), owner)
    for role in [role for role in ("preprocessor", "encoder", "cross_asset") if role in arguments]:
        arguments[role] = _part(role, arguments[role], code)
    if "streams" in arguments:
        tables = _as_table("streams", arguments["streams"])
        arguments["streams"] = {name: _stream(name, table, code) for name, table in tables.items()}
    with explained(owner, f"cannot be made with {arguments}"):
        return make(**arguments)


def _as_table(what: str, table: object) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ConfigError(f"{what} is {table!r}, but must be a table, as in {{ window = 64 }}.")
    return dict(table)
