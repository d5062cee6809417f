import pandas as pd
import pytest

from btprep import DataError
from btprep.data.bars import with_history


def test_numbered_rows_join_and_are_checked_like_times():
    rows = pd.DataFrame({"close": [1.0, 2, 3, 4]})
    pd.testing.assert_frame_equal(with_history(rows[:2], rows[2:]), rows)
    with pytest.raises(DataError, match="runs to 2, but the bars start at 2"):
        with_history(rows[:3], rows[2:])
