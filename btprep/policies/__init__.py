"""Policies: named streams of features, then a core, then a head."""

from btprep.policies.account_streams import AccountStream
from btprep.policies.classes import FeedForwardPolicy, RecurrentPolicy
from btprep.policies.policy import Policy
from btprep.policies.streams import Stream

__all__ = ["AccountStream", "FeedForwardPolicy", "Policy", "RecurrentPolicy", "Stream"]
