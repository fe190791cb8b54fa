"""A router's results are counted, listed and drawn readably for any number of experts."""

import re
from itertools import pairwise

import pytest

from mediator_hf import OutputError
from mediator_hf.evaluation.route_plot import MOST_EXPERTS, confusion_figure
from mediator_hf.evaluation.route_scores import RouteScores
from mediator_hf.evaluation.routed_rows import RoutedPrompt
from mediator_hf.runtime.routes import Reason


def scored(*results):
    """Return the scores of rows that are each a label, a leader, a confidence and a runner-up."""
    rows = []
    for index, (label, leader, sure, rival) in enumerate(results):
        reason, right = Reason(leader, "text", 0, False, "why"), label and label == leader
        place = f"rows.csv, line {index + 1}"
        rows.append(RoutedPrompt(index, place, label, None, reason, right, sure, rival, 1 - sure))
    return RouteScores(rows)


def crowd(experts):
    """Each expert loses one row to the next, and e7 loses four."""
    names = [f"e{number}" for number in range(experts)]
    wrong = [(name, to, 0.6, name) for name, to in pairwise(names)]
    return scored(*((name, name, 0.9, "e0") for name in names), *wrong, *[wrong[7]] * 3)


def listed(section):
    return [int(number) for number in re.findall(r"^line (\d+) ", section, re.MULTILINE)]


def test_the_least_sure_rows_come_first_and_the_rows_keep_their_order():
    scores = scored(
        ("a", "b", 0.9, "a"), (None, "a", 0.6, "b"), ("a", "a", 0.5, "b"), ("b", "a", 0.7, "b")
    )
    *_, wrong, right, _ = str(scores).split("\n\n")
    assert listed(wrong) == [2, 4, 1] and listed(right) == [3]
    assert "line 4 went to a, not b (confidence 0.700; b has 0.300)\n" in wrong
    assert "line 1 went to b, not a (confidence 0.900)\n" in wrong
    assert [row.index for row in scores.least_sure()] == [2, 1, 3, 0]
    assert [row.index for row in scores.rows] == [0, 1, 2, 3]


def test_a_file_that_is_all_right_still_shows_its_few_least_sure_rows():
    text = str(scored(*(("a", "a", 1 - row / 100, "b") for row in range(8))))
    assert listed(text) == [8, 7, 6, 5, 4] and text.endswith("and 3 more, which --json lists")
    assert "confused" not in text


def test_the_calibration_counts_labelled_rows_by_confidence():
    rows = [("a", "a", 0.9), ("a", "b", 0.96), ("a", "a", 1.0), ("a", "b", 0.0), (None, "a", 0.6)]
    bins = scored(*((*row, "c") for row in rows)).calibration()
    assert [(each.low, each.rate) for each in bins] == [(0, (0, 1)), (0.9, (1, 2)), (0.99, (1, 1))]
    assert bins[1].mean == pytest.approx(0.93)


def test_rows_with_no_label_are_drawn_by_their_close_calls():
    scores = scored(*[(None, "a", 0.6, "b")] * 2, (None, "a", 0.95, "c"), ("b", "a", 0.6, "c"))
    assert scores.close_calls() == {("a", "b"): 2} and scores.confusions() == {("b", "a"): 1}
    assert re.search(r"runner-up\):\na -> b  #+  2 of 3\n\n", str(scores))
    assert [axes.get_ylabel() for axes in confusion_figure(scores.rows).axes] == [
        "labelled",
        "leader",
    ]


@pytest.mark.parametrize("experts", [18, 150, 1000])
def test_many_experts_get_bars_in_place_of_the_matrix(experts):
    lines = str(crowd(experts)).splitlines()
    assert max(map(len, lines)) <= 100 and len(lines) < 200
    assert not any(line.startswith("labelled") for line in lines)
    top, second = lines[lines.index("Most confused (labelled -> chosen):") + 1 :][:2]
    assert top.split() == ["e7", "->", "e8", "#" * 20, "4", "of", "5"] and second.count("#") == 5


def test_the_heat_map_of_many_experts_shows_the_most_confused():
    [axes] = confusion_figure(crowd(1000).rows).axes
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert names[:2] == ["e7", "e8"] and len(names) == MOST_EXPERTS
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert cells[1, 0] == "4" and (0, 1) not in cells


@pytest.mark.parametrize("names", [["$x^{$", "long" * 50], ["a"], [f"e{n}" for n in range(30)]])
def test_any_names_are_drawn_even_if_nothing_is_confused(names, tmp_path):
    scored(*((name, name, 1.0, None) for name in names)).plot(tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


def test_a_picture_that_cannot_be_written_is_an_error_of_ours(tmp_path):
    (tmp_path / "map.png").mkdir()
    with pytest.raises(OutputError, match="cannot write"):
        scored(("a", "a", 1.0, None)).plot(tmp_path / "map.png")
