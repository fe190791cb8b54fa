"""Every kind of source gives the same sample, and a broken one is named with its line."""

import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mediator_hf.options import load_options
from mediator_hf.prompts import Example, read_examples, read_rows
from mediator_hf.prompts.loading import sample
from mediator_hf.runtime.errors import DataError

PAIRS = [("2, plus 2?", " four"), ('Café; or "tea"?', "tea"), ("Two\nlines", "007"), ("NA", "null")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}


def table(delimiter=",", header=("prompt", "response")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *PAIRS])
    return text.getvalue()


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


FILES = {
    "clean.jsonl": LINES,
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "twice.jsonl": LINES + LINES,
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": "\ufeff" + json.dumps(ROWS[::-1], indent=2),
    "lines.json": LINES,
    "clean.csv": table(),
    "excel.csv": "\ufeff" + table(";", ("Prompt", "RESPONSE ")).replace("\n", "\r\n") + ";\r\n",
    "declared.csv": "sep=;\n" + table(";"),
    "joined.csv": "\n" + table() + "\n" + table(),
    "clean.tsv": table("\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_examples_in_the_same_order(tmp_path, name):
    examples = read_examples(write(tmp_path, name, FILES[name]))
    assert sorted((example.prompt, example.response) for example in examples) == sorted(PAIRS)
    assert examples == read_examples(ROWS)


def test_parquet_text_and_typed_tables(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "p.parquet")
    assert read_examples(tmp_path / "p.parquet") == read_examples(ROWS)
    assert list(read_rows(tmp_path / "p.parquet")) == ROWS
    text = write(tmp_path, "p.txt", "\ufeffone, two \r\n\r\n  three\r\n")
    assert list(read_rows(text)) == [{"prompt": "one, two"}, {"prompt": "  three"}]
    typed = write(tmp_path, "p.csv", 'id, prompt, response\n1, "a, b", c\n')
    assert read_examples(typed) == [Example("a, b", "c")]


def test_a_data_set_is_streamed_by_split_and_column(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder = tmp_path / "set"
    folder.mkdir()
    write(folder, "train.jsonl", '{"query": "seen"}\n')
    write(folder, "test.jsonl", '{"query": "unseen"}\n')
    assert read_examples(folder, column="query") == [Example("seen")]
    with pytest.raises(DataError, match=r"dev.*train.*test"):
        read_examples(folder, split="dev")

    load, asked = datasets.load_dataset, []

    def from_the_folder(path, name, revision, **options):
        asked.append((path, name, revision))
        return load(str(folder), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_the_folder)
    assert read_examples("org/set:main@v2", split="test", column="query") == [Example("unseen")]
    assert asked == [("org/set", "main", "v2")]


@pytest.mark.parametrize(
    ("row", "layout", "expected"),
    [
        ({"Question": "q", "Answer": 4}, {}, Example("q", "4")),
        ({"question": "q", "answer": {"aliases": ["a"]}}, {}, Example("q")),
        (
            {"instruction": "i", "input": "x", "output": "o", "text": "t"},
            {},
            Example("i\n\nx", "o"),
        ),
        ({"instruction": "i", "input": float("nan")}, {}, Example("i")),
        ({"text": "t"}, {}, Example("t")),
        ({"A": "a", "B": "b"}, {"column": "a", "response_column": "B"}, Example("a", "b")),
        ("bare", {"column": "a"}, Example("bare")),
        ("{x}", {"template": "{Q}: {prompt}\nA:"}, Example("{Q}: {x}\nA:")),
        ({"prompt": "Hi", "response": "Yo"}, {"chat": True}, Example(messages=(USER, REPLY))),
        ({"prompt": "Hi", "messages": [USER, REPLY]}, {}, Example(messages=(USER, REPLY))),
        ({"prompt": [USER], "completion": [REPLY]}, {}, Example(messages=(USER, REPLY))),
        ({"messages": json.dumps([USER])}, {}, Example(messages=(USER,))),
        ([USER | {"content": [{"type": "text", "text": "Hi"}]}], {}, Example(messages=(USER,))),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
            {},
            Example(messages=(USER, REPLY)),
        ),
    ],
)
def test_columns(row, layout, expected):
    assert read_examples([row], **layout) == [expected]


BROKEN = [
    ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": \n', "line 3: not valid JSON"),
    ("p.jsonl", '{"query": "a", "id": 1}\n', "line 1: .*columns query, id.*--column"),
    ("p.jsonl", '{"messages": ["a"]}\n', "line 1: each turn"),
    ("p.jsonl", '{"prompt": {"a": 1}}\n', "line 1: 'prompt' holds a dict"),
    ("p.jsonl", '{"prompt": "\\ud83d"}\n', "line 1: .*surrogate"),
    ("p.jsonl", "[" * 100_000, "line 1: nested too deeply"),
    ("p.jsonl", "3\n", "line 1: expected text"),
    ("p.json", '["a", "b", ', "item 3: not valid JSON"),
    ("p.csv", 'prompt\n"a\nb"\nc, d\n', "line 4: 2 cells"),
    ("p.csv", 'prompt\na\n"b\nc\n', "line 3: unbalanced quotes"),
    ("p.csv", "prompt,prompt\na,b\n", "line 1: the column 'prompt' appears twice"),
    ("p.csv", "prompt,Prompt\na,b\n", "line 2: two columns"),
    ("p.csv", "prompt\ncafé\n".encode("cp1252"), "not UTF-8"),
    ("p.txt", "abc".encode("utf-16-le"), "line 1: .*UTF-8"),
    ("p.txt", "x" * 1_000_001, "line 1: .*longer than 1,000,000"),
    ("p.txt.gz", gzip.compress(b"abc" * 99)[:-9], "ended before"),
    ("p.parquet", "PAR1", "not a readable Parquet"),
    ("p.xlsx", "", "must end in one of"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_named_with_line_and_cause(tmp_path, name, content, cause):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        read_examples(write(tmp_path, name, content))


def test_all_unusable_sources_are_reported_together(tmp_path):
    prompts = {
        "a": tmp_path / "gone.csv",
        "b": list("xyzzz"),
        "c": {"rows": ROWS, "column": "promt"},
    }
    with pytest.raises(DataError) as caught:
        load_options(experts=dict.fromkeys(prompts, "org/model"), prompts=prompts).load_prompts()
    missing, few, misspelt = str(caught.value).splitlines()
    assert "gone.csv: No such file" in missing
    assert "3 distinct prompts" in few
    assert "Did you mean 'prompt'" in misspelt


def test_a_source_overrides_the_shared_layout_and_the_seed_picks_the_sample():
    texts = [str(number) for number in range(100)]

    def loaded(seed):
        prompts = {"a": texts, "b": {"rows": texts, "template": "B{prompt}"}}
        shared = {"template": "A{prompt}", "max_prompts": 10, "seed": seed}
        experts = dict.fromkeys(prompts, "org/model")
        return load_options(experts=experts, prompts=prompts, **shared).load_prompts()

    first = loaded(0)
    assert [example.prompt[0] for example in first["a"] + first["b"]] == ["A"] * 10 + ["B"] * 10
    assert first == loaded(0) != loaded(1)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("abc", max_size=3)), st.integers(1, 12), st.integers(0, 9))
def test_a_limited_sample_is_the_start_of_the_whole_shuffle(texts, limit, seed):
    whole = sample(map(Example, texts), None, seed)
    assert sorted(example.prompt for example in whole) == sorted(set(texts))
    assert sample(map(Example, reversed(texts)), limit, seed) == whole[:limit]


@pytest.mark.parametrize("name", ["big.jsonl", "big.json", "big.csv"])
def test_a_large_file_is_sampled_throughout_without_being_held(tmp_path, name):
    rows = [json.dumps(f"{number} " + "x" * 10_000) for number in range(400)]
    lines = "\n".join(rows)
    content = {"big.jsonl": lines, "big.json": f"[{','.join(rows)}]", "big.csv": f"text\n{lines}"}
    path = write(tmp_path, name, content[name])
    tracemalloc.start()
    examples = read_examples(path, limit=20)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert {int(example.prompt.split()[0]) // 100 for example in examples} == {0, 1, 2, 3}
