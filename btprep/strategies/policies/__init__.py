"""Policies: named streams of features, then a core, then a head."""

from btprep.strategies.policies.deep import FeedForwardPolicy, RecurrentPolicy
from btprep.strategies.policies.policy import Policy
from btprep.strategies.policies.sparse import SparsePolicy
from btprep.strategies.policies.streams import AccountStream, Stream

__all__ = ["AccountStream", "FeedForwardPolicy", "Policy", "RecurrentPolicy", "SparsePolicy", "Stream"]
