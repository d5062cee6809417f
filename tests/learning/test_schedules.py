import pytest

import btprep as bp


@pytest.mark.parametrize(("shape", "quarter"), [("linear", 12.25), ("cosine", 13.8033), ("exponential", 8)])
def test_a_schedule_moves_from_start_to_end_and_stays(shape, quarter):
    schedule = bp.Schedule(start=16, end=1, steps=100, shape=shape)
    assert [schedule(step) for step in (0, 25, 100, 999)] == pytest.approx([16, quarter, 1, 1], rel=1e-5)


@pytest.mark.parametrize(
    ("rate", "message"),
    [
        (-1, "learning_rate = -1"),
        ({"start": 1, "end": 0}, "needs a value for 'steps'"),
        ({"start": 1, "end": 0, "step": 5}, "Did you mean 'steps'"),
        ({"start": 1, "end": 0, "steps": 5, "shape": "exponential"}, "cannot start or end at 0"),
    ],
)
def test_a_bad_rate_is_explained(rate, message):
    with pytest.raises(bp.ConfigError, match=message):
        bp.PPO(learning_rate=rate)
