"""export(): a merged model as stock checkpoints or PEFT adapters, which need no remote code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from tabulate import tabulate
from transformers import PreTrainedTokenizerBase
from transformers.tokenization_utils_base import SPECIAL_TOKENS_MAP_FILE
from transformers.utils import CHAT_TEMPLATE_FILE

from mediator_hf.options import BASE_NAME, check_name
from mediator_hf.repository.card import render
from mediator_hf.repository.licences import ENCODER_NOTICE
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.shards import weight_bytes
from mediator_hf.repository.staging import check_destination, check_free_disk, staged
from mediator_hf.runtime.errors import OptionError, RepositoryError
from mediator_hf.runtime.experts import Mix
from mediator_hf.runtime.loading import CARD, LICENCE_FILES
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
from mediator_hf.runtime.routes import row_weights

from .adapter_loss import RoutedExpert
from .adapters import Adapter
from .standalone_router import write_standalone_router
from .stock import adopt_conventions, leader, own_generation_config, write_stock

FORMATS = ("transformers", "peft")


@dataclass
class AdapterReport:
    """`kl` and `centre_kl` are per token from the routed expert, and None for an exact adapter."""

    bytes: int
    truncated: list[str]
    omitted: list[str]
    kl: float | None = None
    centre_kl: float | None = None


@dataclass
class ExportReport:
    """`bytes` is the size of the stock checkpoint's weights."""

    contents: str
    bytes: int
    adapters: dict[str, AdapterReport] = field(default_factory=dict)

    def __str__(self) -> str:
        summary = f"{self.contents}, as a stock checkpoint: {self.bytes / 1e6:,.1f} MB."
        if not self.adapters:
            return summary
        rows = [
            (name, f"{own.bytes / 1e6:,.2f}", len(own.truncated), len(own.omitted))
            + (("exact", "-") if own.kl is None else (f"{own.kl:.2g}", f"{own.centre_kl:.2g}"))
            for name, own in self.adapters.items()
        ]
        headers = ("adapter", "MB", "truncated", "omitted", "KL a token", "without adapter")
        return f"{summary}\n\n{tabulate(rows, headers, disable_numparse=True)}"


def export(
    model: str | Path,
    *,
    out: str | Path,
    expert: str | Mapping[str, float] | None = None,
    centre: bool = False,
    format: str = "transformers",
    rank: int | None = None,
    lora_only: bool = False,
    overwrite: bool = False,
) -> ExportReport:
    """Write one `expert`, a blend of them by weight, or the `centre` as a stock checkpoint.

    With format="peft", write base/, adapters/NAME/ and router/ instead. A delta that is not low
    rank is then cut to `rank`, by default one that is measured to lose little. `lora_only` omits
    the deltas that would need `modules_to_save`.
    """
    _check_choices(expert, centre, format, rank, lora_only)
    merged = MergedRepository(model)
    names = list(merged.config().expert_names)
    merged.check_unquantized()
    _check_names(names)
    shares = [] if expert is None else row_weights(expert, names)
    mix = tuple((index, share) for index, share in enumerate(shares) if share)
    check_destination(out, [merged.source.folder], overwrite)
    tokenizer, templates, loaded = merged.tokenizer(), merged.expert_templates(), merged.load()
    # An expert that was trained on a wrapper gets a chat template that writes it.
    for name, form in zip(names, loaded.config.prompt_forms, strict=True):
        if form and form["wrapper"] and not form["chat"]:
            templates[name] = form["chat_template"]
    check_free_disk(out, sum(parameter.nbytes for parameter in loaded.backbone.parameters()))
    with staged(out, overwrite) as folder, torch.no_grad():
        if format == "peft":
            report = _write_peft(loaded, tokenizer, templates, folder, rank, lora_only)
            models = [folder / name for name in ("base", "router") if (folder / name).exists()]
            merged.copy_files(folder, LICENCE_FILES)
        else:
            write_stock(loaded, mix, folder)
            if mix:
                template = templates.get(names[leader(mix)])
                ends = loaded.config.end_tokens[leader(mix)]
                adopt_conventions(tokenizer, ends, template)
            report, models = ExportReport(_describe(mix, names), weight_bytes(folder)), [folder]
        for place in models:
            merged.copy_files(place)
            # This older file would override the end token that an expert brings.
            (place / SPECIAL_TOKENS_MAP_FILE).unlink(missing_ok=True)
            tokenizer.save_pretrained(place)
            if place != folder / "router":
                # A stock checkpoint holds none of the router's encoder.
                (place / ENCODER_NOTICE).unlink(missing_ok=True)
        _write_card(merged, folder, report)
    return report


def _check_choices(
    expert: object, centre: bool, format: str, rank: int | None, lora_only: bool
) -> None:
    if format not in FORMATS:
        raise OptionError(f"format is one of {', '.join(FORMATS)}; got {format!r}")
    if (expert is not None) + centre + (format == "peft") != 1:
        raise OptionError("choose one of --expert NAME, --centre and --format peft")
    if format != "peft" and (rank is not None or lora_only):
        raise OptionError("--rank and --lora-only are for --format peft")
    if rank is not None and (type(rank) is not int or rank < 1):
        raise OptionError(f"rank is a whole number of at least 1; got {rank!r}")


def _check_names(names: list[str]) -> None:
    """They become folder names, and the config may be a stranger's."""
    for name in set(names) - {BASE_NAME}:
        try:
            check_name(name)
        except ValueError as error:
            raise RepositoryError(f"config.json names the expert {name!r}, but {error}") from None


def _describe(mix: Mix, names: list[str]) -> str:
    if len(mix) > 1:
        return "A blend of " + " and ".join(f"{share:.3g} {names[i]}" for i, share in mix)
    return f"The expert {names[mix[0][0]]}" if mix else "The centre"


def _write_peft(
    model: MediatorForCausalLM,
    tokenizer: PreTrainedTokenizerBase,
    templates: Mapping[str, str],
    folder: Path,
    rank: int | None,
    lora_only: bool,
) -> ExportReport:
    tied = {name.removesuffix(".weight") for name in model.backbone.all_tied_weights_keys}
    reports, untie = {}, False
    for expert, name in enumerate(model.config.expert_names):
        routed = RoutedExpert(model, expert, tokenizer.encode("\n"))
        place = folder / "adapters" / name
        adapter = (
            Adapter.of(model, expert, rank, lora_only) if rank else routed.close_adapter(lora_only)
        )
        adapter.save(place)
        own_generation_config(model, expert).save_pretrained(place)
        if name in templates:
            (place / CHAT_TEMPLATE_FILE).write_text(templates[name], encoding="utf-8")
        report = AdapterReport(weight_bytes(place), adapter.truncated, adapter.omitted)
        if adapter.truncated or adapter.omitted:
            report.kl = routed.loss(adapter.weight)
            report.centre_kl = routed.loss(Adapter(model).weight)
        reports[name] = report
        # Merging such an adapter into a tied base would add its delta twice.
        untie |= bool(tied & adapter.factors.keys())
    write_stock(model, (), folder / "base", untie)
    if model.router is not None:
        write_standalone_router(model, tokenizer, folder / "router")
    return ExportReport("The centre", weight_bytes(folder / "base"), reports)


def _write_card(merged: MergedRepository, folder: Path, report: ExportReport) -> None:
    """The licence and the parents still apply."""
    inherited = merged.source.card()
    keys = ("library_name", "pipeline_tag", "license", "base_model", "base_model_relation")
    card = render(
        "exported.md.jinja",
        {key: inherited.get(key) for key in keys},
        title=report.contents + (" and its adapters" if report.adapters else ""),
        source=merged.source.hub_id,
        summary=str(report),
    )
    (folder / CARD).write_text(card, encoding="utf-8")
