"""How many environments there are, and how many threads serve them."""

from typing import Annotated

from pydantic import Field

from btprep.settings import Count, Settings

Threads = Annotated[Count, Field(le=1024)]


class Workers(Settings):
    """Each thread runs its share of the environments, and the learner waits for all of them."""

    envs: Count = 64
    """The environments, each with its own account, place in the bars and random stream."""
    threads: Threads = 2
    """The threads that share the environments."""
    tensorflow_threads: Threads | None = None
    """TensorFlow's threads within an operation, which affect rounding. The default is one for each core."""
