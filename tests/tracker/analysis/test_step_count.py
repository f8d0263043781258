import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracker.analysis.step_count import StepCount, holdings, model_name
from tracker.runners.probe.events import StepEvent


def counted(turns):
    """The step of each update, given the optimizer of each. The count is stored in between."""
    count, steps = StepCount(), []
    for number, optimizer in enumerate(turns, 1):
        count = StepCount(**json.loads(json.dumps(vars(count))))
        count.see(StepEvent(step=number, optimizers=[int(optimizer)]))
        steps.append(count.steps)
    return count, steps


@pytest.mark.parametrize(
    ("turns", "steps", "takes_turns"),
    [
        pytest.param("0" * 9, 9, False, id="one model"),
        pytest.param("01" * 30, 30, True, id="a GAN"),
        pytest.param("012" * 7, 7, True, id="critic, actor and temperature"),
        pytest.param("000001" * 8, 40, True, id="five critic steps for each of the generator"),
        pytest.param("011111" * 8, 40, True, id="the generator first"),
        pytest.param("0" * 10 + "01" * 10, 20, True, id="a discriminator that starts late"),
        pytest.param("0" * 20 + "1" * 20, 40, False, id="two stages"),
        pytest.param(("0" * 5 + "1" * 5) * 3, 30, False, id="stages that recur"),
        pytest.param("0" * 5 + "1" * 5 + "2" * 5, 15, False, id="three stages"),
    ],
)
def test_steps_are_counted_as_the_script_counts_them(turns, steps, takes_turns):
    count, _ = counted(turns)
    assert (count.steps, count.takes_turns) == (steps, takes_turns)


@given(st.text("0123", min_size=1, max_size=60))
def test_any_order_of_updates_counts_up_and_gives_a_model_one_row_a_step(turns):
    count, steps = counted(turns)
    assert steps == sorted(steps) and set(steps) == set(range(1, count.steps + 1))
    assert count.at(len(turns)) == count.steps
    # Only a model's first turn may fall in the step of its second.
    rows = list(zip(turns, steps, strict=True))
    assert len(rows) - len(set(rows)) <= len(set(turns)) - 1


def test_what_is_logged_before_a_late_step_is_written_gets_that_step():
    count, _ = counted("01" * 4 + "0")
    assert [count.at(update) for update in (0, 7, 8, 9, 10, 11)] == [0, 4, 4, 5, 5, 6]


def test_a_count_that_the_job_sets_back_is_followed():
    count, steps = StepCount(), []
    for number, own in enumerate([101, 102, 103, 102, 103], 1):
        count.see(StepEvent(step=number, job_step=own))
        steps.append(count.start + count.steps)
    assert steps == [101, 102, 103, 102, 103]


def test_a_model_is_named_by_its_part_only_where_another_optimizer_has_the_rest():
    held = holdings(
        [
            (0, "GAN", "generator.0.weight"),
            (1, "GAN", "critic.0.weight"),
            (2, "Encoder", "weight"),
            (2, "Decoder", "weight"),
            (None, "Teacher", "weight"),
        ]
    )
    names = [model_name(held, stepped) for stepped in ([0], [1], [0, 1], [2], [3])]
    assert names == ["GAN.generator", "GAN.critic", "GAN", "Encoder and Decoder", None]
