"""A merge's options, from keywords and from recipe files."""

import re
from pathlib import Path

import pytest
import yaml

from mediator_hf.options import MAX_EXPERTS, load_options
from mediator_hf.prompts import PromptSource
from mediator_hf.recipe_table import READ_BY, RECIPES
from mediator_hf.runtime.errors import OptionError

EXPERTS = {"math": "org/math", "code": "org/code"}
RECIPE = "experts:\n  math: org/math\n  code: org/code\n"


def refusal(recipe_file=None, **options):
    with pytest.raises(OptionError) as caught:
        load_options(recipe_file, **options)
    return str(caught.value)


def write(folder, content):
    folder.mkdir(exist_ok=True)
    path = folder / "recipe.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_a_file_and_keywords_give_the_same_options(tmp_path):
    text = "\ufeff" + RECIPE + "budget: 5e-2\nseed: 010\nallow_distant: yes\ndtype: bf16\nrank:\n"
    from_file = load_options(write(tmp_path, text.replace("\n", "\r\n")))
    typed = load_options(experts=EXPERTS, budget=0.05, seed=10, allow_distant=True, dtype="bf16")
    assert from_file.model_dump() == typed.model_dump()
    assert (typed.recipe, typed.top_k, typed.dtype) == ("auto", 2, "bfloat16")


def test_keywords_override_the_file_and_add_experts(tmp_path):
    path = write(tmp_path, RECIPE + "top_k: 1\nseed: 3\n")
    options = load_options(path, top_k=3, seed=None, experts={"qa": Path("qa"), "code": "a/b"})
    assert (options.top_k, options.seed) == (3, 3)
    assert options.experts == {"math": "org/math", "code": "a/b", "qa": "qa"}


def test_names_that_yaml_would_retype_stay_names(tmp_path):
    options = load_options(write(tmp_path, "experts: {no: a/b, 2024: c/d}\nfallback: no\n"))
    assert (list(options.experts), options.fallback) == (["no", "2024"], "no")


def test_every_problem_is_reported_with_the_nearest_match():
    message = refusal(
        experts=EXPERTS,
        budgte=0.1,
        centre="medain",
        fallback="Math",
        top_k=0,
        prompts={"math": {"source": "m.csv", "colum": "q"}},
    )
    assert message.startswith("5 problems")
    for meant in ("budget", "median", "math", "column"):
        assert f"Did you mean '{meant}'?" in message
    assert "auto, median, mean, base" in message
    assert "top_k: Input should be greater than or equal to 1" in message


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("budget", "15%"),
        ("budget", "0,15"),
        ("budget", float("nan")),
        ("temperature", 0),
        ("temperature", "inf"),
        ("top_k", 1.5),
        ("seed", -1),
        ("dtype", "int8"),
        ("device", "cuda 0"),
        ("template", "Question: {question}"),
        ("chat_template_from", "qa"),
        ("base", ""),
    ],
)
def test_impossible_values_name_their_key(key, value):
    assert refusal(experts=EXPERTS, **{key: value}).startswith(f"{key}: ")


@pytest.mark.parametrize("key", READ_BY)
def test_an_option_is_taken_only_by_the_recipes_that_read_it(key):
    values = {"centre": "mean", "fallback": "math", "routed_layers": [0], "router": "centre"}
    values["tune"] = {"math": PromptSource(source="valid.jsonl")}
    value = (values | {"describe": {"math": "sums"}, "target": "vllm", "fidelity": 99}).get(key, 1)
    for recipe in RECIPES:
        given = {"experts": EXPERTS, "recipe": recipe, key: value}
        given |= {"target": "vllm"} if key == "max_rank" else {}
        if recipe in READ_BY[key]:
            options = load_options(**given | ({"target": "vllm"} if key == "max_rank" else {}))
            assert getattr(options, key) == value
            assert load_options(**options.for_recipe("average")).experts == EXPERTS
        else:
            assert f"{key}: recipe '{recipe}' would ignore it" in refusal(**given)


@pytest.mark.parametrize("name", ["../up", "a/b", "a.b", "a: b", "a\n", "", "-a", "Base", "x" * 65])
def test_unsafe_names_are_refused_in_one_line(name):
    message = refusal(experts={name: "org/model"})
    assert "name" in message
    assert "\n" not in message


def test_names_must_differ_on_a_file_system_that_ignores_case():
    assert "letter case" in refusal(experts={"math": "a", "Math": "b"})


def test_the_number_of_experts_is_limited():
    many = {f"e{index}": "org/model" for index in range(MAX_EXPERTS)}
    assert len(load_options(experts=many).experts) == MAX_EXPERTS >= 64
    assert f"at most {MAX_EXPERTS}" in refusal(experts=many | {"more": "org/model"})


def test_only_the_fallback_may_lack_prompts():
    prompts = {"math": "math.jsonl"}
    assert "none for code" in refusal(experts=EXPERTS, prompts=prompts, recipe="paper")
    assert list(load_options(experts=EXPERTS, prompts=prompts, fallback="code").prompts) == ["math"]
    assert load_options(experts=EXPERTS, fallback="base").fallback == "base"
    assert "Did you mean 'math'" in refusal(experts=EXPERTS, prompts={"maths": "math.jsonl"})
    assert "join these files" in refusal(experts={"a": "b"}, prompts={"a": ["1.csv", "2.csv"]})


def test_a_recipe_file_takes_descriptions_base_prompts_and_an_encoder(tmp_path):
    (tmp_path / "encoder").mkdir()
    text = "describe:\n  math: no\n  code: >\n    two\n    lines\nprompts:\n  base: other.txt\n"
    options = load_options(write(tmp_path, f"{RECIPE}{text}router: encoder"))
    assert options.describe == {"math": "no", "code": "two lines"}
    assert options.prompts["base"].source == str(tmp_path / "other.txt")
    assert options.router == str(tmp_path / "encoder")
    changed = load_options(tmp_path / "recipe.yaml", describe={"math": "sums"})
    assert changed.describe == {"math": "sums", "code": "two lines"}
    assert not changed.for_recipe("average")["prompts"]
    (tmp_path / "centre").mkdir()
    for router in ("centre", "org/encoder"):
        assert load_options(write(tmp_path, f"{RECIPE}router: {router}")).router == router


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"describe": {"maths": "sums"}}, "Did you mean 'math'"),
        ({"describe": {"base": "the rest"}}, "'base' is not one of"),
        ({"describe": {"math": " \x07\n"}}, "empty"),
        ({"describe": {"math": "x" * 401}}, "at most 400"),
        ({"describe": {"math": "\udcff"}}, "(?i)unicode|UTF-8"),
        ({"prompts": {"base": "other.txt"}, "recipe": "paper"}, "'base' is not one of"),
    ],
)
def test_bad_descriptions_and_base_prompts_are_refused(options, cause):
    assert re.search(cause, refusal(experts=EXPERTS, **options))


def test_paths_are_relative_to_the_recipe(tmp_path, monkeypatch):
    home = tmp_path / "project"
    (home / "experts" / "math").mkdir(parents=True)
    path = write(
        home,
        "base: org/base@v1\nexperts: {math: experts/math, code: ./missing}\n"
        "prompts: {math: data/m.jsonl, code: {source: 'org/set:main', split: test}}\n",
    )
    monkeypatch.chdir(tmp_path)
    options = load_options("project/recipe.yaml")
    assert options.base == "org/base@v1"
    assert options.experts == {"math": str(home / "experts/math"), "code": str(home / "missing")}
    assert options.prompts["math"].source == str(home / "data/m.jsonl")
    assert options.prompts["code"].source == "org/set:main"
    assert "project/recipe.yaml" in options.inputs()

    (tmp_path / "here").mkdir()
    assert "relative to the recipe" in refusal(write(path.parent, "experts: {a: here}"))


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{level}: &a{level} [*a{level - 1}, *a{level - 1}]\n" for level in range(1, 60)
)
BROKEN = {
    "line 4: the key 'math' appears twice": RECIPE + "  math: org/other\n",
    "line 2: found character '\\t'": "experts:\n\tmath: a\n",
    "nested more than": "a: " + "[" * 50_000,
    "with aliases expanded": ALIAS_BOMB,
    "deep with aliases": "a: &a [*a]",
    "at most 4,000,000 bytes": "#" * 4_000_001,
    "could not determine a constructor": "experts: !!python/name:os.getcwd",
    "a YAML mapping": "",
    "line 4: 'maybe' is not a valid !!bool": RECIPE + "chat: !!bool maybe",
    "'' is not a valid !!int": RECIPE + "seed: !!int",
    "is not a valid !!float": RECIPE + "budget: !!float " + "1:" * 1000 + "1",
    "this is not a valid !!bool": RECIPE + "chat: !!bool [a]",
    "2002:timestamp": RECIPE + "seed: !!timestamp soon",
    "characters with aliases": f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 600}]",
    "Windows path": 'base: "C:\\Users\\me"',
    "control character": 'base: "models\\test\\base"',
    "no-break space": "base:\xa0a\nexperts:\n  a: b",
    "straight quotes": RECIPE + "template: Question: {prompt}",
    "describe.math: it has no value": RECIPE + "describe:\n  math:\n",
    "not UTF-8": RECIPE.encode("utf-16"),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_recipe_names_the_file_and_the_cause(tmp_path, cause):
    message = refusal(write(tmp_path, BROKEN[cause]))
    assert "recipe.yaml" in message
    assert cause in message


@pytest.mark.parametrize(
    ("typed", "template"),
    [
        (r"'Q {prompt}\nA'", "Q {prompt}\nA"),
        (r"Q {prompt}\nA", "Q {prompt}\nA"),
        (r'"Q {prompt}\nA"', "Q {prompt}\nA"),
        (">-\n      Q {prompt}\\nA", "Q {prompt}\nA"),
        (r'"{prompt} \\neq"', r"{prompt} \neq"),
        ("|-\n      {prompt}\n      \\neq", "{prompt}\n\\neq"),
    ],
)
def test_a_template_breaks_lines_as_the_flag_does(tmp_path, typed, template):
    source = f"prompts:\n  math:\n    source: m.txt\n    template: {typed}\n"
    options = load_options(write(tmp_path, f"{RECIPE}{source}template: {typed}\n"))
    assert options.template == options.prompts["math"].template == template


def test_tags_that_fit_their_values_are_read(tmp_path):
    options = load_options(write(tmp_path, RECIPE + "chat: !!bool yes\nbudget: !!float 0.2"))
    assert (options.chat, options.budget) == (True, 0.2)


def test_a_missing_recipe_is_named(tmp_path):
    assert "gone.yaml: No such file" in refusal(tmp_path / "gone.yaml")


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_published_recipe_is_valid_and_holds_nothing_private(tmp_path, recipe):
    options = load_options(
        recipe=recipe,
        base="/secret/base",
        experts={"math": "secret/math", "code": "org/code"},
        prompts={"math": ["a secret prompt"], "code": {"source": "secret.csv", "column": "secret"}},
        template="secret {prompt}",
        trust_remote_code=True,
        seed=7,
    )
    text = yaml.safe_dump(options.published({"base": None, "math": None, "code": "org/code@abc"}))
    assert "secret" not in text
    again = load_options(write(tmp_path, text))
    assert (again.recipe, again.seed, again.experts["code"]) == (recipe, 7, "org/code@abc")
    assert not again.trust_remote_code


@pytest.mark.parametrize("typed", ["0-2,5", "5 0-2", ["0-2", 5], (5, 2, 1, 0)])
def test_routed_layers_take_ranges(typed):
    options = load_options(experts={"a": "x"}, recipe="paper", routed_layers=typed)
    assert options.routed_layers == [0, 1, 2, 5]


def test_a_backward_range_of_layers_is_refused():
    with pytest.raises(OptionError, match="2-0 runs backwards"):
        load_options(experts={"a": "x"}, recipe="paper", routed_layers="2-0")
