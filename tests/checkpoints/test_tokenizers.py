"""An expert whose tokenizer is saved or spelt in another way answers as it does alone."""

import io
import json
import shutil
import tomllib
from pathlib import Path

import pytest
import sentencepiece
import tiny
import torch
from oracles import QUICK, load, slow
from packaging.requirements import Requirement
from paths import ROOT
from saved_inputs import edit_json, notes_of, pool_of, save_adapter
from tokenizers import AddedToken, processors
from transformers import AutoTokenizer, LlamaTokenizer

from mediator_hf import CheckpointError, add, dry_run, merge
from mediator_hf.checkpoints import read_metadata
from mediator_hf.merging.input_checks import checked_metadata
from mediator_hf.options import load_options

TEXT, CHAT = "tea at nine", [{"role": "user", "content": "tea at nine"}]


@torch.no_grad()
def scores(folder, tokens, route=None, model=None, chat=False):
    """Return the logits of these tokens, along a text that the folder's own tokenizer splits."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(CHAT) if chat else tokenizer(TEXT)
    options = {"route": route} if route else {}
    logits = (model or load(folder))(input_ids=torch.tensor([ids["input_ids"]]), **options).logits
    return logits[0][:, tokenizer.convert_tokens_to_ids(tokens)]


def starting_with(start):
    """Return the tiny tokenizer, which now puts this token before every text."""
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = start
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{start} $A", special_tokens=[(start, tokenizer.bos_token_id)]
    )
    return tokenizer


def respell(folder):
    for file in Path(folder).glob("tokenizer*.json"):
        file.write_text(file.read_text().replace(tiny.IM_START, "<|go|>"))
    return folder


WORDS = sorted(tiny.tokenizer().get_vocab().keys() - {tiny.IM_START})


@pytest.mark.parametrize("family", ["llama", slow("mistral")])
def test_a_start_token_may_be_spelt_differently(tmp_path, family):
    model, tokenizer = tiny.base_model(family, num_hidden_layers=1), starting_with(tiny.IM_START)
    base = tiny.save(model, tmp_path / "base", tokenizer)
    experts = {
        name: tiny.save(tiny.fine_tuned(model, name), tmp_path / name, tokenizer)
        for name in ("plain", "respelt")
    }
    experts["lora"] = tmp_path / "lora"
    targets = ["embed_tokens", "q_proj"]
    adapted = save_adapter(model, experts["lora"], trained_on=base, target_modules=targets)
    tokenizer.save_pretrained(experts["lora"])
    for name in ("respelt", "lora"):
        respell(experts[name])
    report = merge(base=base, experts=experts, recipe="lossless", out=tmp_path / "out")
    assert not report.warnings
    merged = load(tmp_path / "out")
    for name, folder in experts.items():
        for chat in (False, True):
            alone = scores(folder, WORDS, model=adapted if name == "lora" else None, chat=chat)
            found = scores(tmp_path / "out", WORDS, name, merged, chat)
            torch.testing.assert_close(found, alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("first", ["plain", slow("respelt")])
def test_such_an_expert_can_be_added(tmp_path, first):
    model, tokenizer = tiny.base_model(num_hidden_layers=1), starting_with(tiny.IM_START)
    base = tiny.save(model, tmp_path / "base", tokenizer)
    earlier = tiny.save(tiny.fine_tuned(model, first), tmp_path / first, tokenizer)
    earlier = respell(earlier) if first == "respelt" else earlier
    merge(base=base, experts={first: earlier}, out=tmp_path / "one", **QUICK)
    with torch.no_grad():
        model.get_input_embeddings().weight[tokenizer.bos_token_id] *= -1
    late = respell(tiny.save(model, tmp_path / "late", tokenizer))
    options = {"expert": "late", "source": late, "base": base, "budget": 2}
    assert not add(tmp_path / "one", out=tmp_path / "two", **options).warnings
    alone = scores(late, WORDS)
    assert scores(tmp_path / "two", WORDS, "late").dist(alone) < 0.25 * scores(base, WORDS).dist(
        alone
    )


def test_a_start_token_that_means_something_else_to_the_base_is_refused(tmp_path):
    folders = {
        name: tiny.save(tiny.base_model(), tmp_path / name, starting_with(start))
        for name, start in {"base": tiny.IM_START, "a": tiny.IM_START, "b": tiny.IM_END}.items()
    }
    with pytest.raises(CheckpointError, match="The tokenizer of b splits or frames text"):
        merge(base=folders.pop("base"), experts=folders, out=tmp_path / "out")


def test_a_plain_install_reads_sentencepiece():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {"sentencepiece", "protobuf"} <= {
        Requirement(line).name for line in project["dependencies"]
    }


@pytest.mark.parametrize("old", ["base", "expert"])
def test_a_checkpoint_with_only_tokenizer_model_merges(tmp_path, old):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT, *tiny.gibberish("qa", 100)]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=tiny.VOCABULARY_SIZE,
        byte_fallback=True,
        minloglevel=2,
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True}
    model = tiny.base_model(num_hidden_layers=1)
    for name, weights in {"base": model, "expert": tiny.fine_tuned(model, "qa")}.items():
        weights.save_pretrained(folder := tmp_path / name)
        (folder / "tokenizer.model").write_bytes(trained.getvalue())
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        if name != old:
            AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "new")
            shutil.copy(tmp_path / "new" / "tokenizer.json", folder)
    out = tmp_path / "out"
    merge(base=tmp_path / "base", experts={"qa": tmp_path / "expert"}, recipe="lossless", out=out)
    oracle = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    assert AutoTokenizer.from_pretrained(out)(TEXT).input_ids == oracle.encode(TEXT, add_bos=True)
    assert (out / "tokenizer.json").exists()
    assert not any(str(tmp_path) in file.read_text() for file in out.glob("*.json"))
    pieces = oracle.id_to_piece(list(range(tiny.VOCABULARY_SIZE)))
    alone = scores(tmp_path / "expert", pieces)
    torch.testing.assert_close(scores(out, pieces, "qa"), alone, atol=1e-4, rtol=1e-4)


def reloaded(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("layout", ["saved", "template in settings", "template alone"])
def test_an_adapter_keeps_its_template_and_end_token_without_a_vocabulary(clean, tmp_path, layout):
    save_adapter(tiny.base_model(), tmp_path)
    template = "{{ messages[0].content }}?{{ eos_token }}"
    original = tiny.tokenizer()
    original.chat_template, original.eos_token = template, tiny.IM_END
    if layout == "saved":
        original.save_pretrained(tmp_path)
        (tmp_path / "tokenizer.json").unlink()
    elif layout == "template in settings":
        settings = {"chat_template": template, "eos_token": tiny.IM_END}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    else:
        (tmp_path / "chat_template.jinja").write_text(template)
        (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": tiny.IM_END}))
    pool, chat = pool_of(clean.base, math=tmp_path), [{"role": "user", "content": "hi"}]
    for tokenizer in (pool.tokenizer, pool.experts["math"].origin.load_tokenizer()):
        assert tokenizer.apply_chat_template(chat) == original.apply_chat_template(chat)
    assert pool.experts["math"].end_tokens[0] == original.eos_token_id


def test_a_legacy_tokenizer_reads_the_same_however_often_it_is_saved(math, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b"]
    for file in math.glob("tokenizer*"):
        file.unlink()
    LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}).save_pretrained(math)
    edit_json(math / "tokenizer_config.json", legacy=True, add_bos_token=True)
    original = AutoTokenizer.from_pretrained(math)
    assert original.tokenize("a</s>b") == ["▁", "a", "</s>", "▁", "b"]
    merged = pool_of(math, math=math).tokenizer
    for _ in range(2):
        merged = reloaded(merged, tmp_path / "out")
        assert merged("a</s>b").input_ids == original("a</s>b").input_ids
        assert merged.eos_token == "</s>"


def frame(tokenizer, template):
    special = [(tiny.EOS, 0)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=special
    )


READINGS = {
    "start token": lambda tokenizer: frame(tokenizer, f"{tiny.EOS} $A"),
    "made special": lambda tokenizer: tokenizer.add_special_tokens({"extra_special_tokens": ["a"]}),
    "strips spaces": lambda tokenizer: tokenizer.add_tokens(
        AddedToken(tiny.IM_END, rstrip=True, special=True)
    ),
}


@pytest.mark.parametrize("change", READINGS)
def test_a_reading_is_kept_if_all_experts_share_it(clean, math, tmp_path, change):
    tokenizer, text = tiny.tokenizer(), " ".join(tiny.prompts("qa", 9)) + f"{tiny.IM_END} b"
    READINGS[change](tokenizer)
    tokenizer.eos_token = tiny.IM_END
    expected = reloaded(tokenizer, math)(text).input_ids
    assert expected != tiny.tokenizer()(text).input_ids
    merged = reloaded(pool_of(clean.base, math=math).tokenizer, tmp_path / "out")
    assert (merged(text).input_ids, merged.eos_token) == (expected, tiny.EOS)

    found = read_metadata(clean.base, clean.experts | {"math": math})
    assert found.base_tokenizer(text).input_ids == tiny.tokenizer()(text).input_ids
    assert [note.experts for note in notes_of(found, "tokenizer")] == [("math",)]


def test_an_end_token_after_every_prompt_is_not_kept(clean, math):
    tokenizer = tiny.tokenizer()
    frame(tokenizer, f"$A {tiny.EOS}")
    tokenizer.save_pretrained(math)
    found = read_metadata(clean.base, {"math": math})
    assert found.base_tokenizer("a").input_ids == tiny.tokenizer()("a").input_ids
    assert notes_of(found, "appended_end_token")
    # This would refuse the merge if the end token counted as a loss.
    checked_metadata(load_options(base=clean.base, experts={"math": math}))


def test_an_added_word_is_shown_as_the_others_would_have_read_it(clean, math):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool>", "xyz"])
    tokenizer.save_pretrained(math)
    edit_json(math / "config.json", vocab_size=322)
    [note] = notes_of(read_metadata(clean.base, clean.experts | {"math": math}), "added_words")
    assert "code, qa will get 'xyz' as one unknown token, and not as x y z" in note.text
    with pytest.raises(CheckpointError, match=r"(?s)'xyz'.*--accept-loss tokenizer$"):
        dry_run(base=clean.base, experts=clean.experts | {"math": math})
