"""Registers the environments without importing Gymnasium, which would make every command wait for NumPy."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def register_with_gymnasium() -> None:
    """Register the environments now if Gymnasium is loaded, or else as soon as it is."""
    if "gymnasium" in sys.modules:
        _register(sys.modules["gymnasium"])
    else:
        sys.meta_path.insert(0, _GymnasiumFinder())


def _register(gymnasium: ModuleType) -> None:
    batched = "btprep.envs.trading:TradingVectorEnv"
    gymnasium.register("btprep/Trading-v0", "btprep.envs.trading:TradingEnv", vector_entry_point=batched)
    gymnasium.register("btprep/Backtrader-v0", "btprep.envs.backtrader_env:BacktraderEnv")


class _GymnasiumFinder:
    """An import hook that finds Gymnasium as the other hooks do, and registers once its module has run."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "gymnasium":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec:
            spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register(module)
