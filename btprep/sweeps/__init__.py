"""Many runs over walk-forward folds, seeds and settings, in local processes or on Ray. Only workers load TensorFlow."""

from btprep.data.folds import Folds
from btprep.sweeps.running import sweep

__all__ = ["Folds", "sweep"]
