"""Adding and removing experts: the others must not change by a bit."""

import copy
import json
import shutil
from pathlib import Path

import hub_stand_in
import peft
import pytest
import saved_models
import stored
import tiny
import torch
import yaml
from oracles import NAMES, PROMPTS, batch, close, ids, load
from paths import FORMATS
from routers import ENCODER_TERMS, TYPICAL, beside_router, chances, nearest, recipe_of
from transformers import AutoTokenizer

from mediator_hf import MediatorError, OutputError, add, inspect, merge, refit, remove
from mediator_hf.cli import main
from mediator_hf.repository.publish.hub import push_folder

BUDGET = beside_router(0.4)
AUTO = {"budget": BUDGET, "calibration_tokens": 512}
OWN_TEMPLATE = "{% for m in messages %}User: {{ m['content'] }}\n{% endfor %}Bot:"
UNSEEN = tiny.prompts("chat", 6, seed=5)

# The module's fixtures still run the self-check, and the tests have oracles of their own.
pytestmark = pytest.mark.usefixtures("no_self_check")


def answered(name):
    return [{"prompt": prompt, "response": prompt[:4]} for prompt in tiny.prompts(name)]


def weight_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors*")}


def with_token(model, token):
    tokenizer, model = tiny.tokenizer(), copy.deepcopy(model)
    tokenizer.add_tokens([token], special_tokens=True)
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model, tokenizer


def save_adapter(folder, **options):
    torch.manual_seed(0)
    options = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | options
    model = peft.get_peft_model(tiny.base_model(), peft.LoraConfig(**options))
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def assert_unchanged(before, after, experts):
    """Check that these experts and the centre keep their records, files and answers."""
    first, second = load(before), load(after)
    names = ["model.safetensors", *(stored.expert_file(before, name).name for name in experts)]
    old, new = weight_files(before), weight_files(after)
    assert [new.get(name) for name in names] == [old.get(name) for name in names]
    assert all(first.config.expert(name) == second.config.expert(name) for name in experts)
    for route in [*experts, dict.fromkeys(experts[:2], 0.5)]:
        assert torch.equal(*(m(**batch(), route=route).logits for m in (first, second)))
        written = (m.generate(**batch(), route=route, max_new_tokens=3) for m in (first, second))
        assert torch.equal(*written)
    return second


@torch.no_grad()
def measured_fidelity(model, name, expert, base):
    def divergence(teacher, student):
        teacher, student = teacher.log_softmax(-1), student.log_softmax(-1)
        return (teacher.exp() * (teacher - student)).sum()

    rows = [ids(text) for text in UNSEEN]
    lost = sum(divergence(expert(x).logits, model(x, route=name).logits) for x in rows)
    return 100 * (1 - lost / sum(divergence(expert(x).logits, base(x).logits) for x in rows))


@pytest.fixture(scope="module")
def original(tiny_merge):
    return tiny_merge("auto", "llama", **AUTO)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A fine-tune with its own end token, chat template and licence."""
    model, tokenizer = tiny.fine_tuned(tiny.base_model(), "chat"), tiny.tokenizer()
    tokenizer.eos_token, tokenizer.chat_template = tiny.IM_END, OWN_TEMPLATE
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    folder = Path(tiny.save(model, tmp_path_factory.mktemp("chat"), tokenizer))
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


@pytest.fixture(scope="module")
def grown(original, chat, tmp_path_factory):
    home = tmp_path_factory.mktemp("grown")
    (home / "chat.jsonl").write_text("\n".join(map(json.dumps, answered("chat"))))
    flags = [f"--expert=chat={chat}", f"--prompts=chat={home / 'chat.jsonl'}"]
    assert main(["add", str(original), *flags, f"--out={home / 'model'}"]) == 0
    return home / "model"


def test_adding_leaves_the_others_alone_and_routes_to_all(original, grown):
    model = assert_unchanged(original, grown, [*NAMES, "base"])
    assert nearest(model, [*TYPICAL, *UNSEEN]) == [*NAMES, *["chat"] * len(UNSEEN)]


def test_the_new_expert_is_kept_within_its_share(original, grown, chat):
    before, after = inspect(original), inspect(grown)
    measured = measured_fidelity(load(grown), "chat", load(chat), tiny.base_model())
    assert measured > 90
    assert after.experts[-1].fidelity == pytest.approx(measured, abs=5)
    assert 0 < after.total_bytes - before.total_bytes <= before.model_bytes * BUDGET / 3


def test_every_file_knows_of_the_new_expert(original, grown, chat):
    before, after, model = inspect(original), inspect(grown), load(grown)
    assert after.experts[:3] == before.experts
    assert after.router.held_out("chat").total == 40
    assert not any(after.router.confusion["chat"].get(name, 0) > 4 for name in NAMES)
    assert after.router.confusion["math"] == before.router.confusion["math"]
    assert any(
        "math, code, qa were measured before the change to chat" in note for note in after.notes
    )
    assert not [note for note in after.find("confusable") if "chat" in note.experts]
    assert [e.end_tokens for e in model.config.experts] == [[0], [0], [0], [3], [0]]
    assert model.generation_config.eos_token_id == [0, 3]
    assert json.loads((grown / "expert_chat_templates.json").read_text()) == {"chat": OWN_TEMPLATE}
    assert AutoTokenizer.from_pretrained(grown).chat_template == tiny.CHATML
    recipe = yaml.safe_load((grown / "recipe.yaml").read_text())
    assert list(recipe["experts"]) == list(recipe["prompts"]) == [*NAMES, "chat"]
    assert recipe["budget"] == pytest.approx(BUDGET * 4 / 3, rel=1e-5)
    assert "| chat | not on the Hub | mit |" in (grown / "README.md").read_text()
    assert (grown / "bytes.png").read_bytes() != (original / "bytes.png").read_bytes()
    for private in (str(chat.parent), tiny.prompts("chat")[0]):
        assert not any(private.encode() in path.read_bytes() for path in grown.iterdir())


def test_removing_undoes_adding(original, grown, tmp_path):
    assert main(["remove", str(grown), "--expert", "chat", "--out", str(tmp_path / "back")]) == 0
    back = tmp_path / "back"
    assert weight_files(back) == weight_files(original)
    for name in ("config.json", "generation_config.json", "recipe.yaml", "tokenizer.json"):
        assert (back / name).read_bytes() == (original / name).read_bytes()
    assert not (back / "expert_chat_templates.json").exists()
    before, after = inspect(original), inspect(back)
    assert (after.experts, after.router.confusion) == (before.experts, before.router.confusion)
    assert any("chat was added later" in note for note in inspect(grown).notes)
    assert not any("added later" in note or "own chat template" in note for note in after.notes)
    assert [layer.bytes for layer in after.layers] == [layer.bytes for layer in before.layers]


@pytest.mark.parametrize("recipe", ["auto", "lossless", "paper", "lora"])
def test_removing_the_first_expert_leaves_the_rest_alone(recipe, original, tiny_merge, tmp_path):
    source = original if recipe == "auto" else tiny_merge(recipe)
    report = remove(source, expert="math", out=tmp_path / "less")
    left = ["code", "qa"] if recipe == "lora" else ["code", "qa", "base"]
    model = assert_unchanged(source, tmp_path / "less", left)
    assert model.config.expert_names == left
    assert nearest(model, TYPICAL[1:]) == ["code", "qa"]
    assert report.total_bytes < inspect(source).total_bytes


def test_a_rival_is_named_until_it_is_removed(original, chat, tmp_path):
    options = {"prompts": tiny.prompts("math", seed=3), "calibration_tokens": 64}
    report = add(original, expert="sums", source=chat, out=tmp_path / "more", **options)
    [warning] = [text for text in report.warnings if "tell apart" in text]
    assert "of math and sums" in warning
    report = remove(tmp_path / "more", expert="sums", out=tmp_path / "less")
    assert not any("sums" in warning for warning in report.warnings)
    close(chances(tmp_path / "less"), chances(original), 0)


def test_a_removed_rival_is_not_named_by_later_changes(tiny_merge, tiny_pool, tmp_path):
    pool = tiny_pool("llama")
    prompts = pool.prompts | {"code": tiny.prompts("math", seed=3)}
    report = refit(tiny_merge("lossless"), prompts=prompts, out=tmp_path / "rivals")
    assert ("math", "code") in [note.experts for note in report.find("confusable")]
    remove(tmp_path / "rivals", expert="code", out=tmp_path / "less")
    report = refit(tmp_path / "less", describe={"qa": "letters"}, out=tmp_path / "later")
    assert not any("code" in warning for warning in report.warnings)


def test_an_expert_that_is_removed_and_added_gets_the_prompts_that_it_got(
    with_encoder, tiny_pool, tmp_path
):
    remove(with_encoder, expert="math", out=tmp_path / "less")
    newcomer = {"source": tiny_pool("llama").experts["math"], "prompts": answered("math")}
    report = add(tmp_path / "less", expert="math", **newcomer, out=tmp_path / "again")
    before, after = chances(with_encoder), chances(tmp_path / "again")
    assert before["math"].max() > 0.5
    # It is now fitted against the others' centroids, which moves the prompts that were in doubt.
    is_sure = (before["math"] - 0.5).abs() > 0.4
    close(after["math"][is_sure], before["math"][is_sure], 0.02)
    assert is_sure.sum() > 5 and (after["math"] - before["math"]).abs().mean() < 0.05
    assert (
        report.router.held_out("math").hits
        >= inspect(with_encoder).router.held_out("math").hits - 1
    )
    assert not any("removed" in note or "no part" in note for note in report.notes)
    budgets = [recipe_of(folder)["budget"] for folder in (with_encoder, tmp_path / "again")]
    assert budgets[1] == pytest.approx(budgets[0], rel=1e-4)
    assert inspect(tmp_path / "less").size <= 1 + recipe_of(tmp_path / "less")["budget"]
    for folder in ("less", "again"):
        assert ENCODER_TERMS in (tmp_path / folder / "LICENSE-router.txt").read_text()


@pytest.mark.parametrize("prompted", [True, False])
def test_replacing_changes_only_that_experts_weights(prompted, original, tmp_path):
    newer = tiny.fine_tuned(tiny.base_model(), "newer")
    flags = ["--replace", f"--expert=code={tiny.save(newer, tmp_path / 'newer')}"]
    if prompted:
        (tmp_path / "code.txt").write_text("\n".join(tiny.prompts("chat")))
        flags.append(f"--prompts=code={tmp_path / 'code.txt'}")
    out = tmp_path / "out"
    assert main(["add", str(original), *flags, "--calibration-tokens=128", f"--out={out}"]) == 0
    model = assert_unchanged(original, out, ["math", "qa", "base"])
    close(chances(out), chances(original), 0)
    old, new = weight_files(original), weight_files(out)
    shards = {stored.expert_file(folder, "code").name for folder in (original, out)}
    assert {name for name in old | new if old.get(name) != new.get(name)} == shards
    assert len(shards) == 2
    assert measured_fidelity(model, "code", newer, tiny.base_model()) > 80
    before, after = inspect(original), inspect(out)
    assert after.router == before.router and [entry.name for entry in after.experts] == [*NAMES]
    assert (after.experts[1].fidelity is not None) == prompted
    assert after.size <= 1 + BUDGET == 1 + recipe_of(out)["budget"]


def test_a_format_1_model_keeps_its_router_and_takes_no_new_expert_with_it(tmp_path):
    old, pool = FORMATS / "1/auto", saved_models.make_pool(tmp_path)
    source = pool["experts"]["math"]
    with pytest.raises(MediatorError, match="run `mediator refit` first"):
        add(old, expert="chat", source=source, prompts=tiny.prompts("chat"), out=tmp_path / "more")
    add(old, expert="code", source=source, replace=True, out=tmp_path / "new")
    close(chances(tmp_path / "new"), chances(old), 0)
    remove(old, expert="qa", out=tmp_path / "fewer")
    model = load(tmp_path / "fewer")
    assert (model.config.format_version, model.router.kind) == (3, "gaussian")
    assert nearest(model, PROMPTS[:2]) == ["math", "code"]


def test_a_model_without_a_router_and_with_added_tokens_grows(tmp_path):
    base = tiny.base_model()
    tuned, tokenizer = with_token(tiny.fine_tuned(base, "math"), "<sum>")
    experts = {"math": tiny.save(tuned, tmp_path / "math", tokenizer)}
    options = {"base": tiny.save(base, tmp_path / "base"), "budget": 0.3}
    merge(experts=experts, centre="base", out=tmp_path / "one", **options)
    adapter = save_adapter(tmp_path / "lora")
    add(tmp_path / "one", expert="lora", source=tmp_path / "lora", out=tmp_path / "two", **options)
    plain = tiny.fine_tuned(base, "code")
    source = tiny.save(plain, tmp_path / "code")
    add(tmp_path / "two", expert="code", source=source, budget=2, out=tmp_path / "three")
    model = assert_unchanged(tmp_path / "one", tmp_path / "three", ["math", "base"])
    assert model.router is None
    with torch.no_grad():
        logits = model(ids(UNSEEN[0]), route="lora").logits
        close(logits[..., :-1], adapter(ids(UNSEEN[0])).logits)
        assert logits[..., -1].max() < -1e30
        tuned_logits, origin = (stock(ids(UNSEEN[0])).logits for stock in (plain, base))
        kept = model(ids(UNSEEN[0]), route="code").logits[..., :-1]
        assert kept.dist(tuned_logits) < 0.15 * origin.dist(tuned_logits)
    assert [e.unknown_tokens for e in model.config.experts] == [[], *[[[320, 321]]] * 3]


def test_a_resaved_moe_in_bfloat16_with_an_expert_as_fallback_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny.FAMILIES["mixtral"], "num_hidden_layers", 2)
    monkeypatch.setattr(tiny.FAMILIES["mixtral"], "intermediate_size", 32)
    pool = tiny.make_pool(tmp_path, "mixtral", ("math", "code", "chat"), torch.bfloat16)
    source = pool.experts.pop("chat")
    options = {"fallback": "code", "budget": beside_router(0.3), "calibration_tokens": 64}
    prompts = {"math": answered("math")}
    merge(base=pool.base, experts=pool.experts, prompts=prompts, out=tmp_path / "a", **options)
    load(tmp_path / "a").save_pretrained(tmp_path / "b")
    report = add(
        tmp_path / "b", expert="chat", source=source, prompts=answered("chat"), out=tmp_path / "c"
    )
    model = assert_unchanged(tmp_path / "b", tmp_path / "c", ["math", "code"])
    close(
        model(**batch(), route="math").logits,
        load(tmp_path / "a")(**batch(), route="math").logits,
        0,
    )
    assert nearest(model, [PROMPTS[0], UNSEEN[0]]) == ["math", "chat"]
    assert report.experts[-1].fidelity > 50
    assert any("the centre stood in" in note for note in report.notes)
    for name, cause in (("code", "is the fallback"), ("math", "is the last expert")):
        with pytest.raises(MediatorError, match=cause):
            remove(tmp_path / "a", expert=name, out=tmp_path / "d")


def test_a_model_whose_tokenizer_has_its_own_code_grows_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path)  # so that sys.path is restored afterwards
    pool = tiny.make_pool(tmp_path, names=("math", "code"), layers=1)
    Path(pool.base, "tokenization_own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        "class OwnTokenizer(PreTrainedTokenizerFast):\n    pass\n"
    )
    settings = Path(pool.base, "tokenizer_config.json")
    auto_map = {"AutoTokenizer": [None, "tokenization_own.OwnTokenizer"]}
    custom = {"auto_map": auto_map, "tokenizer_class": "OwnTokenizer"}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | custom))
    newcomer = {"expert": "code", "source": pool.experts.pop("code"), "out": tmp_path / "two"}
    merge(base=pool.base, experts=pool.experts, trust_remote_code=True, out=tmp_path / "one")
    with pytest.raises(MediatorError, match="--trust-remote-code"):
        add(tmp_path / "one", **newcomer)
    add(tmp_path / "one", trust_remote_code=True, **newcomer)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "two", trust_remote_code=True)
    assert type(tokenizer).__name__ == "OwnTokenizer"


def test_a_hub_repository_can_be_the_model(original, tmp_path):
    with hub_stand_in.running(tmp_path / "home"):
        push_folder(original, "someone/merged", False)
        remove("someone/merged", expert="qa", out=tmp_path / "hub")
    remove(original, expert="qa", out=tmp_path / "local")
    hub, local = (
        {p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in ("hub", "local")
    )
    assert hub == local


def untied():
    model = tiny.base_model()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() + 0.01)
    model.config.tie_word_embeddings = False
    return model


def new_token(folder):
    model, tokenizer = with_token(tiny.base_model(), "<new>")
    return {"source": tiny.save(model, folder, tokenizer)}


def wrong_base(folder, **changes):
    path = tiny.save(tiny.base_model(**changes), folder)
    return {"base": path, "source": path}


REFUSED = {
    "already has an expert called math": lambda _: {"expert": "Math"},
    "reserved": lambda _: {"expert": "base"},
    "needs typical prompts": lambda _: {"prompts": None},
    "--replace: 'chat' is not one of": lambda _: {"replace": True},
    "give it to `mediator refit`": lambda _: {"expert": "qa", "replace": True, "describe": "a b"},
    "how to read --prompts": lambda _: {
        "expert": "qa",
        "replace": True,
        "prompts": None,
        "chat": True,
    },
    "budget": lambda _: {"budget": 0},
    "unknown option": lambda _: {"fallback": "math"},
    "is an adapter.*--base": lambda at: save_adapter(at) and {"source": at},
    "adds the tokens '<new>'": new_token,
    "328 embedding rows": lambda at: {
        "source": tiny.save(tiny.base_model(vocab_size=328), at),
        "allow_distant": True,
    },
    "head differs": lambda at: {"source": tiny.save(untied(), at)},
    "too far for a fine-tune": lambda at: {"source": tiny.save(tiny.base_model(seed=1), at)},
    "not the base of .* norm away": lambda at: wrong_base(at, seed=1),
    "not the base of .* rms_norm_eps": lambda at: wrong_base(at, rms_norm_eps=0.1),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_added_is_refused_and_leaves_nothing(cause, original, chat, tmp_path):
    usual = {"expert": "chat", "source": chat, "prompts": tiny.prompts("chat")}
    with pytest.raises(MediatorError, match=cause):
        add(original, out=tmp_path / "out", **usual | REFUSED[cause](tmp_path / "input"))
    assert {path.name for path in tmp_path.iterdir()} <= {"input"}


def test_other_recipes_and_names_are_refused(original, chat, tiny_merge, tmp_path, capsys):
    average = tmp_path / "average"
    merge(base=chat, experts={"chat": chat}, recipe="average", out=average)
    for arguments, cause in (
        (["add", tiny_merge("lossless"), "--expert", f"chat={chat}"], "recipe 'lossless'"),
        (["add", original, "--expert", "a=x", "--expert", "b=y"], "one --expert at a time"),
        (["add", original, "--expert", "a=x", "--prompts", "b=y"], "the new expert is a"),
        (["add", chat, "--expert", f"chat={chat}"], "has no report.json"),
        (["remove", average, "--expert", "chat"], "recipe 'average'"),
        (["remove", original, "--expert", "maths"], "Did you mean 'math'"),
        (["remove", original, "--expert", "base"], "is the fallback"),
    ):
        assert main([*map(str, arguments), "--out", str(tmp_path / "out")]) == 1
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_input_is_never_overwritten(original, chat, tmp_path):
    model = shutil.copytree(original, tmp_path / "model")
    with pytest.raises(OutputError, match="is or contains the input"):
        remove(model, expert="math", out=model, overwrite=True)
    for out in (model, chat):
        with pytest.raises(OutputError, match="is or contains the input"):
            add(model, expert="chat", source=chat, prompts=UNSEEN, out=out, overwrite=True)
