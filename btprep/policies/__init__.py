"""Policies: named streams of features, then a recurrent core, then a head."""

from btprep.policies.recurrent import RecurrentPolicy

__all__ = ["RecurrentPolicy"]
