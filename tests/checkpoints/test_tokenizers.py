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
from saved_inputs import save_adapter
from tokenizers import processors
from transformers import AutoTokenizer

from mediator_hf import CheckpointError, add, merge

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
    model, tokenizer = tiny.base_model(family), starting_with(tiny.IM_START)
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
    model = tiny.base_model()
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
