"""A store of steps that gives them back as sequences. Nothing here loads TensorFlow."""

from btprep.replay.store import SequenceReplay, Sequences

__all__ = ["SequenceReplay", "Sequences"]
