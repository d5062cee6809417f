import pickle
import sys

import pytest

from btprep.sweeps.user_code import digest, pack

CELL = """
WIDTH = 8
class Encoder:
    depth = 2
    def call(self, x):
        return x in {"a", "b"} and helper(x)
def helper(x):
    return x + 1
def make(seed, fee=0.1):
    return [Encoder().result for _ in range(WIDTH)]
"""


def digest_of(text):
    exec(text, names := {"__name__": "__main__"})
    return digest(names["make"])


@pytest.mark.parametrize(("old", "new"), [("8", "9"), ("2", "3"), ("+", "-"), ('"b"', '"c"'), ("0.1", "0.2")])
def test_a_change_to_what_the_function_uses_is_noticed(old, new):
    assert digest_of(CELL.replace(old, new)) != digest_of(CELL)


def test_comments_places_and_unused_names_are_not():
    assert digest_of("\n\nresult = 1" + CELL.replace("x + 1", "x + 1  # why")) == digest_of(CELL)


@pytest.mark.parametrize(("old", "new"), [("gru", "lstm"), ("(32", "(64"), ("close, 8", "close, 9")])
def test_a_policy_made_outside_the_function_is_part_of_it(old, new):
    cell = (
        "import btprep as bp\n"
        "POLICY = bp.RecurrentPolicy(['zscore(close, 8)'], bp.encoders.CausalConv(32), cell='gru')\n"
        "make = lambda seed: bp.Agent(POLICY, seed=seed)"
    )
    assert digest_of(cell) == digest_of(cell) != digest_of(cell.replace(old, new))


def test_the_users_modules_go_whole_only_when_asked(tmp_path, monkeypatch):
    (tmp_path / "my_parts.py").write_text("def three():\n    return 3")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        import my_parts

        whole, named = (pack(lambda: my_parts.three(), with_modules=x) for x in (True, False))
    del sys.modules["my_parts"]
    assert pickle.loads(whole)() == 3
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(named)
