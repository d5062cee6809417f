"""Pickles the user's own code for workers, and hashes it to notice when it has changed."""

import dis
import functools
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from btprep._runtime.settings import Settings
from btprep.errors import ConfigError

INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
PLAIN = str, bytes, int, float, complex, range, date, timedelta, Path, np.generic, type(None)


def pack(thing: object, *, with_modules: bool) -> bytes:
    """Pickle an object for a worker.

    Code from a notebook or script always goes by value. With `with_modules`, so do the user's own modules, which
    another machine lacks.
    """
    own = [x for name, x in sys.modules.copy().items() if with_modules and _file_of(name) and x.__name__ == name]
    modules = [x for x in own if x.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps(thing)
    except Exception as error:  # whatever the user's objects raise
        raise ConfigError(
            f"The code that makes the agent cannot be sent to a worker: {error}. It must not use open files, locks "
            "or the like from outside itself. Make such objects inside the function."
        ) from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def digest(thing: object) -> str:
    """Hash what a function or class does, with the user's functions, classes and plain values that it refers to.

    The hash does not depend on comments, or on the file, cell or line where the code stands.
    """
    return hashlib.sha256("\0".join(_describe(thing, {})).encode(errors="replace")).hexdigest()


def _describe(thing: Any, seen: dict[int, Any]) -> Iterator[str]:
    """Yield the text that stands for an object in its digest. `seen` stops cycles."""
    if isinstance(thing, PLAIN):
        yield repr(thing)
    elif isinstance(thing, FunctionType | type | ModuleType | dict | list) and id(thing) in seen:
        yield "again"
    else:
        seen[id(thing)] = thing  # held, so that no other object takes its id
        yield type(thing).__name__
        for part in _parts(thing):
            yield from _describe(part, seen)
        yield "end"


def _parts(thing: Any) -> list[Any]:
    """List the objects on which this one's behaviour depends."""
    match thing:
        case FunctionType() | type() if not _is_own(thing.__module__):
            return [thing.__qualname__]
        case FunctionType():
            used = {name: thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__}
            enclosed = [cell.cell_contents for cell in thing.__closure__ or ()]
            return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, enclosed, used]
        case type():
            members = {name: x for name, x in vars(thing).items() if callable(x) or not name.startswith("_")}
            return [thing.__bases__, dict(sorted(members.items()))]
        case CodeType():
            return [thing.co_code, thing.co_names, thing.co_consts]
        case ModuleType():
            return [file.read_bytes() if (file := _file_of(thing.__name__)) and file.is_file() else thing.__name__]
        case functools.partial():
            return [thing.func, thing.args, thing.keywords]
        case MethodType() | staticmethod() | classmethod():
            return [thing.__func__, getattr(thing, "__self__", None)]
        case Settings():
            return [{name: getattr(thing, name) for name in sorted(thing.model_fields_set)}]
        case np.ndarray():
            return [thing.tolist() if thing.dtype == object else thing.tobytes(), thing.shape, thing.dtype.str]
        case Mapping():
            return list(thing.items())
        case list() | tuple():
            return list(thing)
        case set() | frozenset():
            return sorted(map(digest, thing))
    if "keras" in sys.modules and isinstance(thing, sys.modules["keras"].Layer):
        return [type(thing), _unnamed(thing.get_config()), thing.get_weights()]
    own = _is_own(type(thing).__module__)
    return [type(thing), {k: x for k, x in getattr(thing, "__dict__", {}).items() if own and not k.startswith("_")}]


def _unnamed(config: Any) -> Any:
    """Drop the names from a layer's config: Keras numbers layers as they are made, whatever they do."""
    if isinstance(config, Mapping):
        return {key: _unnamed(value) for key, value in config.items() if key != "name"}
    return [_unnamed(value) for value in config] if isinstance(config, list | tuple) else config


def _names(code: CodeType) -> list[str]:
    """List the globals that the code reads, with those that the functions and classes inside it read."""
    names = [x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return names + [name for x in code.co_consts if isinstance(x, CodeType) for name in _names(x)]


def _is_own(module: str | None) -> bool:
    return module == "__main__" or module not in sys.modules or bool(_file_of(module))


def _file_of(module: str) -> Path | None:
    """Return a module's file, if the module is the user's: neither Python's, nor installed, nor btprep."""
    file = str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__"))
    own = file.endswith(".py") and not file.startswith(INSTALLED) and module.partition(".")[0] != "btprep"
    return Path(file) if own else None
