import re
from pathlib import Path

import pytest

from btprep.layers.base import FUNCTIONS, is_stock

PAGE = (Path(__file__).parents[2] / "docs" / "layers.md").read_text(encoding="utf-8")


def test_the_reference_table_has_every_function():
    listed = set(re.findall(r"^\| `(\w+)` \| `(\w+)\(", PAGE, re.MULTILINE))
    assert listed == {(kind.__name__, name) for name, kind in FUNCTIONS.items() if is_stock(kind)}


@pytest.mark.slow
def test_the_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert names["forecasts"].index.equals(names["test"].index)
