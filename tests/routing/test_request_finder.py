"""The finder loses none of a turn, and hands the encoder only a few short readings of it."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mediator_hf.routing.networks import FINDERS, packed_networks
from mediator_hf.runtime.request_finder import REQUEST_CHARACTERS, SEGMENT, SENTENCES
from mediator_hf.runtime.route_networks import RouteNetworks

SEEDED = settings(max_examples=40, deadline=None, derandomize=True)
MARKS = [*"\"'.?,:-|<>[(。「 \n", ". ", ", ", "\r\n", "\\n", "</a>", "\ud800", "\x1c", "x" * 320]
TURNS = st.lists(st.sampled_from(MARKS) | st.text(max_size=12), max_size=30).map("".join)
# The last segment may overshoot, and the spaces between segments are not counted.
LONGEST_READING = 2 * REQUEST_CHARACTERS + 310


@pytest.fixture(scope="module", params=FINDERS)
def finder(request):
    networks = RouteNetworks(**FINDERS[request.param])
    return networks.unpack(*packed_networks(request.param, "mean")).finder


@settings(SEEDED, max_examples=100)
@given(TURNS)
def test_the_segments_are_the_whole_turn(turn):
    found = "".join(SEGMENT.findall(turn))
    assert turn.endswith(found) and not turn[: len(turn) - len(found)].strip()


@SEEDED
@given(TURNS, st.integers(1, 20))
@example("", 1)
@example(" \n", 5)
@example(".", 5000)
@example('"', 5000)
@example("a\n", 1000)
@example("a", 5000)
@example("\ud800 dog ", 3)
def test_any_turn_has_a_few_short_readings(finder, text, repeats):
    readings, kinds, languages = finder.find(text * repeats)
    assert 1 <= len(readings) == len({reading.text for reading in readings}) <= SENTENCES + 2
    for reading in readings:
        assert len(reading.text) <= LONGEST_READING
        assert set(reading.text) <= {*text, " "}
        assert all(0 < share <= 1 + 1e-6 for share in reading[1:4])
    torch.testing.assert_close(torch.stack([kinds.sum(), languages.sum()]), torch.ones(2))
