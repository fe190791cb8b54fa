"""The router of format 2 reads a few short excerpts of a turn, and repairs their slips."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mediator_hf.runtime.excerpts import WINDOW, excerpts, with_repaired_copies
from mediator_hf.runtime.spelling import known_words

SEEDED = settings(max_examples=40, deadline=None, derandomize=True)


@SEEDED
@given(st.text(max_size=3 * WINDOW), st.integers(1, 50))
def test_a_turn_of_any_length_is_read_in_a_few_short_excerpts(text, repeats):
    found = [excerpt.text for excerpt in excerpts(text * repeats)]
    assert 1 <= len(found) == len(set(found)) <= 5
    assert max(map(len, found)) <= 2 * WINDOW + 1


@pytest.mark.parametrize("layout", ["{ask}\n\n{document}", "{document}\n{ask}"])
def test_an_instruction_at_either_end_is_read_alone(layout):
    text = layout.format(ask="Shorten this.", document="The tide came in. " * 500 + "It went out.")
    assert [excerpt.text for excerpt in excerpts(text) if excerpt.apart] == ["Shorten this."]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("my pacrel", "my parcel"),
        ("my parrcel", "my parcel"),
        ("my prcl", "my parcel"),
        ("my parsel", "my parcel"),
        ("the Parcels", "the Parcels"),
        ("MY PACREL", "my parcel"),
        ("Pacrel lost", "parcel lost"),
        ("my PRCL at Parsel", "my PRCL at Parsel"),
        ("Zanzibar's 42", "Zanzibar's 42"),
    ],
)
def test_slips_of_spelling_are_repaired(typed, meant):
    words = known_words({"Ġthe": 0, "Ġparce": 1, "Ġparcel": 2, "cel": 3}, {"the": 0, "parcel": 1})
    read = with_repaired_copies(excerpts(typed), words)
    assert [excerpt.text for excerpt in read] == list(dict.fromkeys([typed, meant]))
