"""An answer is found in what a model wrote, and a program is run against its tests."""

from dataclasses import replace

import pytest

from mediator_hf.prompts import Example
from mediator_hf.scoring import programs
from mediator_hf.scoring.answers import end_of_answer, matches, program
from mediator_hf.scoring.tasks import Item


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        (" 9 * 2 = $18.\nThe answer is 18.", "18", True),
        (" The answer is 17. Or is it 18", "18", False),
        (" 3 boxes cost $1,200.00", "Some reasoning.\n#### 1200", True),
        (" so 20-18", "-18", False),
        (" #### -18", "-18", True),
        (" 180", "18", False),
        (" The answer is 12.", "1/2", False),
        (" The answer is 1/2.", "1", False),
        (" The answer is 0.5", "1/2", True),
        (" It weighs 0.00001 kg", "1e-05", True),
        (" 5e+02", "500", True),
        (" I do not know", "18", False),
        (" The Beatles.\nThey came from Liverpool.", "beatles", True),
        (" Paris, Texas", "Paris", False),
        (" ", "A", False),
    ],
)
def test_final_answers(text, answer, right):
    assert matches(text, answer) is right


def test_an_answer_ends_where_the_model_starts_something_else():
    text = " 4\nQuestion: 3+3\nAnswer: 6"
    assert text[: end_of_answer(Item(Example("Question: 2+2\nAnswer:")), text)] == " 4"
    body = "    return x\n\n# note\ndef other():\n    broken("
    item = Item(Example("def f(x):\n"), tests="assert f(1) == 1", completes_prompt=True)
    assert programs.passes(program(item, body[: end_of_answer(item, body)]))
    whole = replace(item, completes_prompt=False)
    assert programs.passes(program(whole, " def f(x):\n    return x"))
    assert programs.passes(program(whole, "Here:\n```python\nf = abs\n```\nDone."))
    assert not programs.passes(program(whole, "f = str"))


@pytest.mark.parametrize(
    "code", ["raise SystemExit(0)", "import os; os._exit(0)", "bytes(2 << 30)", "input()", "(:"]
)
def test_programs_that_do_not_reach_their_end_fail(code):
    assert not programs.passes(code)


def test_an_endless_program_is_stopped():
    assert not programs.passes("import time\nwhile True: time.sleep(1)", seconds=0.2)
