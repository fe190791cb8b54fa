"""Export a merged model as a stock checkpoint, or for PEFT, vLLM or llama.cpp."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase
from transformers.tokenization_utils_base import SPECIAL_TOKENS_MAP_FILE
from transformers.utils import CHAT_TEMPLATE_FILE

from mediator_hf.checkpoints import meta_model
from mediator_hf.compression.planning.targets import TARGETS
from mediator_hf.merging.preflight import Preflight
from mediator_hf.options import BASE_NAME, check_name
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.report.card import render
from mediator_hf.repository.report.licences import ENCODER_NOTICE
from mediator_hf.repository.storage.shards import weight_bytes
from mediator_hf.runtime.errors import OptionError, RepositoryError
from mediator_hf.runtime.files import CARD, LICENCE_FILES
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
from mediator_hf.runtime.routes import Route, resolve_route, topic_route

from .adapter_loss import CAUSE, RoutedExpert, refuse_lossy
from .adapters import Adapter, AdapterLimits
from .engine_adapters import EngineAdapters, mix_adapters, mixes_note
from .gguf_format import check_tools, write_gguf
from .manifest import ADAPTERS, ENGINE_FORMATS, ROUTER, mix_adapter_name
from .report import ExportReport
from .standalone_router import write_standalone_router
from .stock import adopt_conventions, routed_generation_config, write_stock
from .vllm_format import check_exportable, write_vllm

ENGINES = {format: engine for engine, format in ENGINE_FORMATS.items()}
FORMATS = ("transformers", "peft", *ENGINES)


def export(
    model: str | Path,
    *,
    out: str | Path,
    expert: str | Mapping[str, float] | Route | None = None,
    centre: bool = False,
    format: str = "transformers",
    rank: int | None = None,
    lora_only: bool = False,
    quantization: str | None = None,
    accept_loss: str | Sequence[str] = (),
    overwrite: bool = False,
) -> ExportReport:
    """Write one `expert`, a blend by weight or a Route, or the `centre` as a stock checkpoint.

    "topic:NAME" in place of an expert's name stands for that topic's mix.

    With format="peft", write base/, adapters/NAME/ and router/ instead. A delta that is not low
    rank is then cut to `rank`, by default one that is measured to lose little. `lora_only` omits
    the deltas that would need `modules_to_save`.

    With format="vllm" or "gguf", write all that `serve` needs for that engine. vLLM gets the deltas
    as they are. In GGUF, `rank` limits every delta, and `quantization` is a type such as Q4_K_M.

    An adapter that measurably differs from its expert is refused, unless `rank`, `lora_only` or
    accept_loss="deltas" asks for a loss.
    """
    _check_choices(expert, centre, format, rank, lora_only, quantization)
    may_lose = _accepts_loss(accept_loss) or rank is not None or lora_only
    if format == "gguf":
        check_tools(quantization)
    merged = MergedRepository(model)
    config = merged.config()
    merged.check_unquantized()
    _check_names(config.topic_names)
    centre_model = meta_model(config.text_config)
    if format == "gguf":
        # It raises if llama.cpp cannot adapt this architecture.
        TARGETS["llama.cpp"].adaptable(centre_model)
    if format == "vllm":
        check_exportable(config, centre_model, _accepts_loss(accept_loss))
    route = None if expert is None else resolve_route(expert, config, 1)
    preflight = Preflight(out, overwrite, merged=merged)
    centre_bytes = centre_model.num_parameters() * (config.dtype or torch.float32).itemsize
    # GGUF goes through a stock checkpoint and an unquantised file.
    preflight.require_disk(3 * centre_bytes if format == "gguf" else centre_bytes)

    with preflight.writing() as folder, torch.no_grad():
        tokenizer, loaded = merged.tokenizer(), merged.load()
        templates = _chat_templates(merged)
        save_tokenizer = partial(_save_tokenizer, merged, tokenizer)
        merged.copy_files(folder, LICENCE_FILES)
        if format == "transformers":
            report = _write_checkpoint(loaded, route, tokenizer, templates, folder)
            save_tokenizer(folder)
        elif format == "peft":
            report = _write_peft(loaded, tokenizer, templates, folder, rank, lora_only, may_lose)
            save_tokenizer(folder / "base")
        elif format == "vllm":
            report = write_vllm(loaded, folder)
            save_tokenizer(folder)
            if rank is not None or lora_only:
                report.notes.append("--rank and --lora-only cut nothing: vLLM runs every encoding.")
        else:
            adapters = EngineAdapters(loaded, tokenizer, rank)
            if not may_lose:
                refuse_lossy(adapters.losses, format, "Merge with --target llama.cpp")
            report = write_gguf(adapters, folder, save_tokenizer, quantization)
        # The server takes each expert's form and settings from there, even with no router.
        if format in ENGINES or (format == "peft" and loaded.router is not None):
            write_standalone_router(loaded, tokenizer, folder / ROUTER)
            save_tokenizer(folder / ROUTER)
        _write_card(merged, folder, report)
    return report


def _check_choices(
    expert: object,
    centre: bool,
    format: str,
    rank: int | None,
    lora_only: bool,
    quantization: object,
) -> None:
    if format not in FORMATS:
        raise OptionError(f"format is one of {', '.join(FORMATS)}; got {format!r}")
    if (expert is not None) + centre + (format != "transformers") != 1:
        raise OptionError("choose one of --expert NAME, --centre and --format peft, vllm or gguf")
    if format == "transformers" and (rank is not None or lora_only):
        raise OptionError("--rank and --lora-only are for --format peft, vllm or gguf")
    if rank is not None and (type(rank) is not int or rank < 1):
        raise OptionError(f"rank is a whole number of at least 1; got {rank!r}")
    if quantization is not None and (format != "gguf" or not isinstance(quantization, str)):
        raise OptionError("--quantization is for --format gguf, and names a type such as Q4_K_M")


def _accepts_loss(accept_loss: object) -> bool:
    """Check the value of `accept_loss`, and return whether it allows lossy adapters."""
    causes = accept_loss if isinstance(accept_loss, list | tuple | set) else [accept_loss]
    if unknown := [cause for cause in causes if cause != CAUSE]:
        raise OptionError(f"--accept-loss of an export takes only {CAUSE}; got {unknown[0]!r}")
    return bool(causes)


def _check_names(names: list[str]) -> None:
    """Refuse names that are not safe as folder names, since the config may be a stranger's."""
    for name in set(names) - {BASE_NAME}:
        try:
            check_name(name)
        except ValueError as error:
            raise RepositoryError(f"config.json names the expert {name!r}, but {error}") from None


def _describe(route: Route | None) -> str:
    if route is None:
        return "The centre"
    if route.topics:
        return f"The mix of the topic {route.topics[0]}"
    mix = [pair for pair in zip(route.names, route.weights[0].tolist(), strict=True) if pair[1]]
    if route.coefficients.ndim == 3:
        return f"A blend that differs by layer, led by {route.leaders[0]}"
    if mix != [(route.leaders[0], 1.0)]:
        return "A blend of " + (
            " and ".join(f"{share:.3g} {name}" for name, share in mix) or "nothing"
        )
    return f"The expert {route.leaders[0]}"


def _chat_templates(merged: MergedRepository) -> dict[str, str]:
    """Return the chat template of each expert that needs another than the shared one."""
    templates = merged.expert_templates()
    for expert in merged.config().experts:
        # An expert that was trained on a wrapper gets a chat template that writes it.
        if (form := expert.prompt_form) and form["wrapper"] and not form["chat"]:
            templates[expert.name] = form["chat_template"]
    return templates


def _save_tokenizer(
    merged: MergedRepository, tokenizer: PreTrainedTokenizerBase, folder: Path
) -> None:
    """Write the tokenizer, and the merge's other side files, into one folder of the export."""
    merged.copy_files(folder)
    # This older file would override the end token that an expert brings.
    (folder / SPECIAL_TOKENS_MAP_FILE).unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)
    if folder.name != ROUTER:
        # A stock checkpoint holds none of the router's encoder.
        (folder / ENCODER_NOTICE).unlink(missing_ok=True)


def _write_checkpoint(
    model: MediatorForCausalLM,
    route: Route | None,
    tokenizer: PreTrainedTokenizerBase,
    templates: Mapping[str, str],
    folder: Path,
) -> ExportReport:
    """Write the weights under `route`, and give `tokenizer` its lead expert's conventions."""
    write_stock(model, route, folder)
    if route is not None:
        end_tokens = routed_generation_config(model, route).eos_token_id or []
        adopt_conventions(tokenizer, end_tokens, templates.get(route.leaders[0]))
    return ExportReport(_describe(route), weight_bytes(folder))


def _write_peft(
    model: MediatorForCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    templates: Mapping[str, str],
    folder: Path,
    rank: int | None,
    lora_only: bool,
    may_lose: bool,
) -> ExportReport:
    """Write the centre as base/, and each expert's adapter, settings and template beside it."""
    reports, untie, limits = {}, False, AdapterLimits(lora_only=lora_only)
    config, kept = model.config, {}
    mixed = {BASE_NAME, *(name for mix in config.mixes.values() for name in mix["coefficients"])}

    def save(adapter: Adapter, route: Route, name: str) -> int:
        adapter.save(place := folder / ADAPTERS / name)
        routed_generation_config(model, route).save_pretrained(place)
        if (template := templates.get(route.leaders[0])) is not None:
            (place / CHAT_TEMPLATE_FILE).write_text(template, encoding="utf-8")
        return weight_bytes(place)

    for expert, name in enumerate(config.expert_names):
        routed = RoutedExpert(model, expert, tokenizer.encode("\n"))
        adapter = routed.adapter(rank, limits)
        reports[name] = routed.report(adapter, save(adapter, resolve_route(name, config, 1), name))
        if name in mixed:
            kept[name] = adapter
        # Merging such an adapter into a tied base would add its delta twice.
        untie |= adapter.changes_tied
    if not may_lose:
        refuse_lossy(reports, "peft", "--expert NAME writes one expert whole")
    for topic, adapter in (mixes := mix_adapters(model, kept)).items():
        save(adapter, topic_route(topic, config), mix_adapter_name(topic))
    write_stock(model, None, folder / "base", untie)
    notes = [mixes_note(mixes)] if mixes else []
    return ExportReport("The centre", weight_bytes(folder / "base"), reports, notes=notes)


def _write_card(merged: MergedRepository, folder: Path, report: ExportReport) -> None:
    """Write a model card that keeps the merge's licence and parents, which still apply."""
    inherited = merged.source.card()
    keys = ["library_name", "pipeline_tag", "license", "license_name", "license_link"]
    keys += ["base_model", "base_model_relation"]
    card = render(
        "exported.md.jinja",
        {key: inherited.get(key) for key in keys},
        title=report.contents + (" and its adapters" if report.adapters else ""),
        source=merged.source.hub_id,
        summary=str(report),
    )
    (folder / CARD).write_text(card, encoding="utf-8")
