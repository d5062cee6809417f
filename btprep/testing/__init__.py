"""Checks of your own parts: the same that btprep's own must pass."""

from btprep.testing.encoders import check_encoder
from btprep.testing.layers import check_layer

__all__ = ["check_encoder", "check_layer"]
