"""An export's requests are prepared as a merge's are, within what its engine can do."""

import asyncio
import json
import shutil

import pytest
import speaking
import torch
from engine_stand_ins import prepared
from oracles import close, load
from paths import FORMATS
from routers import TYPICAL
from safetensors.torch import load_file
from saved_models import PROMPTS

from mediator_hf import OptionError, export
from mediator_hf.serving.api.requests import CompletionBody
from mediator_hf.serving.export_preparation import BANNED, ExportPreparer, token_biases
from mediator_hf.serving.preparation import Preparer

TOKENIZER = speaking.TOKENIZER
NO_NGRAMS = {"generation_config": '{"no_repeat_ngram_size": 0}'}


@pytest.mark.parametrize("expert", speaking.SYSTEMS)
def test_every_engine_gets_the_same_route_prompt_and_settings(preparer, expert):
    model = speaking.load(speaking.merged())
    usual = prepared(Preparer("merged", model, TOKENIZER), expert)
    found = prepared(preparer, expert, model="alias", **NO_NGRAMS)
    assert (found.expert, found.weights) == (expert, {expert: 1.0})
    assert TOKENIZER.decode(found.prompt) == speaking.expert_prompt(expert, speaking.chat(expert))
    assert found.end_tokens == usual.end_tokens
    del usual.settings["no_repeat_ngram_size"]
    assert found.settings == usual.settings | {"suppress_tokens": []}


@pytest.mark.parametrize("saved", sorted(FORMATS.iterdir()), ids=lambda path: path.name)
def test_an_export_whose_router_has_a_released_format_routes_as_it_did(saved, tmp_path):
    shutil.copytree(saved / "auto", tmp_path / "router")
    preparer = ExportPreparer(["merged"], tmp_path, "The engine", 256)
    bodies = [CompletionBody(prompt=prompt) for prompt in PROMPTS]
    weights = [asyncio.run(preparer.prepare(body)).route.weights for body in bodies]
    close(torch.cat(weights), load_file(saved / "auto.outputs.safetensors")["weights"], 1e-2)


@pytest.mark.parametrize("has_encoder", [True, False])
def test_the_centre_is_held_only_for_a_router_that_reads_it(
    has_encoder, with_encoder, tiny_merge, tmp_path
):
    merged = with_encoder if has_encoder else tiny_merge("auto")
    export(merged, out=tmp_path / "out", format="vllm")
    exported = ExportPreparer(["merged"], tmp_path / "out", "The engine", 256)
    assert {weight.is_meta for weight in exported.model.backbone.parameters()} == {has_encoder}
    usual = Preparer("merged", load(merged), exported.tokenizer)
    for prompt in [*TYPICAL, ". ".join(TYPICAL)]:
        body = CompletionBody(prompt=prompt, echo=True, logprobs=0)
        found, wanted = (asyncio.run(each.prepare(body)) for each in (exported, usual))
        close(found.route.probabilities, wanted.route.probabilities)
        assert [(on.weights, at) for on, at in found.scoring] == [
            (pytest.approx(on.weights), at) for on, at in wanted.scoring
        ]


def test_what_an_engine_cannot_do_is_said(preparer):
    [note] = preparer.notes()
    assert "the no_repeat_ngram_size of qa. A request that would use it is refused" in note
    with pytest.raises(OptionError, match="cannot follow the no_repeat_ngram_size of qa"):
        prepared(preparer, "qa")
    for chosen in ({"num_beams": 2}, {"bad_words_ids": [[5, 6]]}, {"sequence_bias": [[[5, 6], 1]]}):
        with pytest.raises(OptionError, match=f"The engine .* {next(iter(chosen))}"):
            prepared(preparer, generation_config=json.dumps(chosen))
    assert prepared(preparer, generation_config='{"num_beams": 1}').expert == "math"
    assert prepared(preparer, generation_config='{"length_penalty": 2}').expert == "math"
    long = prepared(preparer, max_tokens=999)
    assert len(long.prompt) + long.max_new_tokens == 256


def test_tokens_that_the_lead_expert_never_had_are_banned(exported):
    preparer = ExportPreparer(["merged"], exported, "The engine", 256)
    preparer.config.change_expert("math", unknown_tokens=[[300, 302]])
    chosen = {"logit_bias": {"7": 2.5}, "generation_config": '{"bad_words_ids": [[0], [9]]}'}
    banned = dict.fromkeys([9, 300, 301], BANNED)
    assert token_biases(prepared(preparer, **chosen)) == {7: 2.5} | banned
    assert token_biases(prepared(preparer, route={"math": 1, "code": 2})) == {}
