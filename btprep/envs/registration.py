"""Registers the environments without importing Gymnasium, which would make every command wait for NumPy."""

from types import ModuleType

from btprep._runtime.import_hooks import when_imported


def register_with_gymnasium() -> None:
    """Register the environments now if Gymnasium is loaded, or else as soon as it is."""
    when_imported("gymnasium", _register)


def _register(gymnasium: ModuleType) -> None:
    batched = "btprep.envs.trading:TradingVectorEnv"
    gymnasium.register("btprep/Trading-v0", "btprep.envs.trading:TradingEnv", vector_entry_point=batched)
    gymnasium.register("btprep/Backtrader-v0", "btprep.envs.backtrader_env:BacktraderEnv")
