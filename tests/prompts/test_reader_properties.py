"""Any bytes give examples, options or a MediatorError, with bounded work and memory."""

import contextlib
import gzip
import json
import os
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mediator_hf.options import MergeOptions, load_options
from mediator_hf.prompts import PromptSource, encode, read_examples, read_labelled
from mediator_hf.runtime.errors import MediatorError
from mediator_hf.scoring.tasks import read_task

seeded = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 25)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

CALL = {"id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [CALL]}]
ROWS = [{"prompt": "a, b", "response": "c", "messages": turns} for turns in (None, TURNS)]
RECIPE = """\
base: org/base
experts: &names {math: org/math, code: ./code}
prompts:
  math: {source: m.jsonl, template: 'Q: {prompt}\\n', chat: true}
  code: [a, {prompt: b}]
budget: 0.1
"""


def parquet():
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
FILES = {
    "p.jsonl": LINES,
    "p.jsonl.gz": gzip.compress(LINES, mtime=0),
    "p.json": json.dumps(ROWS, indent=1).encode(),
    "p.csv": b'prompt,response\n"a, b",c\n"d\n""e""",f\n',
    "p.tsv": b'prompt\tresponse\na\tb\n"c\nd"\te\n',
    "p.txt": b"a\nb\n",
    "p.parquet": parquet(),
}
MARKS = [
    *(bytes([byte]) for byte in b"[]{}\"',:;|\t\n\r\\-#&*!%?<> \0\x1b\xff"),
    *(b'{"a":', b"9", b"1e999", b"NaN", b"\\ud800", b"\\U99999999", b"\xef\xbb\xbf", b"sep="),
    *(b"*names", b"<<: ", b"- ", b"~", b"---\n", b"!!bool ", b"!!int ", b"!!float ", b"!!set "),
    *(b"!!map ", b"!!seq ", b"!!timestamp ", b"!!binary ", b"!!python/object:os.getcwd "),
]
# The names that the readers look for, so that random data gets past their first check.
WORDS = st.sampled_from(
    """prompt messages instruction input context system history text output answer choices tests
    tools role from type content value parts user assistant tool function_call tool_calls function
    name arguments id tool_use tool_result data columns train 0 1 expert""".split()  # noqa: SIM905
)
SCALARS = WORDS | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
VALUES = st.recursive(
    SCALARS | st.sampled_from([*TURNS, TURNS, CALL, "\ud800", "\x1b[2J"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(WORDS, inner, max_size=4)
        | inner.map(json.dumps)
    ),
    max_leaves=8,
)
TURN = st.builds(dict.__or__, st.sampled_from(TURNS), st.dictionaries(WORDS, VALUES, max_size=2))
ROW = st.builds(
    dict.__or__,
    st.sampled_from(ROWS) | st.fixed_dictionaries({"messages": st.lists(TURN, max_size=3)}),
    st.dictionaries(WORDS, VALUES, max_size=3),
)


@st.composite
def damaged(draw, clean):
    """Draw random bytes, or a good file with parts cut, replaced, or repeated many times."""
    content = draw(st.sampled_from([clean, clean, clean, b""]))
    for _ in range(draw(st.integers(1, 3))):
        start, cut = (
            draw(st.integers(0, len(content))),
            draw(st.sampled_from([0, 1, 9, 9999, None])),
        )
        piece = draw(st.sampled_from(MARKS) | st.binary(max_size=12))
        piece *= draw(st.sampled_from([1, 1, 1, 2, 2000]))
        content = content[:start] + piece + content[start + (len(piece) if cut is None else cut) :]
    return content


@contextlib.contextmanager
def bounded(size):
    """Function calls stand for time, since their count does not depend on the machine."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    tracemalloc.start()
    sys.setprofile(count)
    try:
        yield
    except MediatorError as error:
        assert all(line.isprintable() for line in str(error).split("\n"))
        assert len(str(error)) < 20_000
    finally:
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert calls < 1_000_000 + 1000 * size
    assert peak < 20_000_000 + 2000 * size


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Return a folder whose clean files were each read once, so no import is counted later."""
    folder = tmp_path_factory.mktemp("bytes")
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
        assert len(read_examples(folder / name)) == 2
    (folder / "r.yaml").write_text(RECIPE)
    assert load_options(folder / "r.yaml").budget == 0.1
    return folder


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.apply_chat_template(TURNS[:1])
    return tokenizer


@pytest.mark.parametrize("name", FILES)
@seeded
@given(data=st.data())
def test_any_bytes_give_examples_or_an_error(name, folder, data):
    size = (folder / name).write_bytes(data.draw(damaged(FILES[name])))
    with bounded(size):
        for example in read_examples(folder / name):
            assert example.messages or example.prompt.strip()


@pytest.mark.parametrize("name", ["p.json", "p.jsonl"])
@seeded
@given(row=ROW | VALUES, chat=st.booleans())
def test_any_json_gives_tokens_or_an_error(name, folder, tokenizer, row, chat):
    path = folder / name
    size = path.write_text(json.dumps(row))
    with bounded(size):
        for example in read_examples(path, chat=chat):
            assert encode(example, tokenizer).prompt
    with bounded(size):
        assert read_task(PromptSource(source=path), None, 0)
    with bounded(size):
        assert read_labelled(path, ["user"], chat)


@seeded
@given(damaged(RECIPE.encode()))
def test_any_bytes_give_options_or_an_error(folder, content):
    with bounded((folder / "r.yaml").write_bytes(content)):
        assert load_options(folder / "r.yaml").experts


@seeded
@given(
    st.sampled_from([*MergeOptions.model_fields]),
    st.sampled_from(["", "!!bool", "!!int", "!!float", "!!str", "!!null", "!!map", "!!merge"]),
    VALUES | st.fixed_dictionaries({"a": VALUES}),
)
def test_any_value_gives_options_or_an_error(folder, key, tag, value):
    text = "experts: {a: org/a}\n" * (key != "experts") + f"{key}: {tag} {json.dumps(value)}"
    with bounded((folder / "r.yaml").write_text(text)):
        assert load_options(folder / "r.yaml").experts
