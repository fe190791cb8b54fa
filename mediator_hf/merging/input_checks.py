"""Check a merge's models, prompts and descriptions, without reading any weights."""

from mediator_hf.checkpoints import InputMetadata, read_metadata
from mediator_hf.checkpoints.descriptions import card_description, described_note
from mediator_hf.checkpoints.model.generation_settings import settings_notes
from mediator_hf.job.expert_prompts import stands_in_chat
from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME, FEW_EXPERTS, MergeOptions
from mediator_hf.prompts import Example, encode_all, summaries
from mediator_hf.prompts.encoding import check_description
from mediator_hf.recipe_table import READ_BY, recipe_class
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.wording import LISTED_NAMES, some

from .losses import refuse_losses
from .preflight import announce


def budget_warnings(budget: float) -> list[Note]:
    """Warn of a budget above a whole model, which is usually a percentage."""
    if budget <= 1:
        return []
    text = (
        f"A budget of {budget:g} means {budget:g} models: the deltas may take {budget:g} times the "
        f"size of one model. For {budget:g}%, give {budget / 100:g}."
    )
    return [Note(text, "large_budget")]


def _crowding_warnings(options: MergeOptions, metadata: InputMetadata) -> list[str]:
    """Warn of a budget that the user gave, and that many adapters must be compressed to fit."""
    count, needed = len(metadata.adapters_of_base), metadata.adapters_size
    is_given = "budget" in options.model_fields_set and options.fidelity is None
    if not is_given or count <= FEW_EXPERTS or needed <= options.budget:
        return []
    return [
        f"Warning: the {count:,} adapters take about {needed:.2g} models, and the budget is "
        f"{options.budget:g}. Those that do not fit are calibrated and compressed, which takes far "
        "longer and loses some fidelity. Without --budget they are stored as they are."
    ]


def checked_metadata(options: MergeOptions) -> InputMetadata:
    """Read the inputs' small files, and refuse models that the recipe cannot merge faithfully."""
    announce(options.notices)
    announce(f"Warning: {warning}" for warning in budget_warnings(options.budget))
    metadata = read_metadata(
        options.base,
        options.experts,
        trust_remote_code=options.trust_remote_code,
        chat_template_from=options.chat_template_from,
        dtype=options.dtype,
        adapter_base=options.adapter_base,
    )
    recipe_class(options.recipe).check(options, metadata)
    announce(_crowding_warnings(options, metadata))
    settings = {name: model.generation_config for name, model in metadata.inputs.items()}
    refuse_losses([*metadata.notes, *settings_notes(settings)], options.accept_loss)
    return metadata


def with_descriptions(
    options: MergeOptions, metadata: InputMetadata
) -> tuple[MergeOptions, list[Note]]:
    """Describe from its card each expert that has neither prompts nor a description.

    Return the options with those descriptions, and a note that quotes each.
    """
    given = {*options.prompts, *options.describe}
    missing = [name for name in options.experts if name not in given and name != options.fallback]
    if not missing or options.recipe not in READ_BY["describe"]:
        return options, []
    lines = {name: card_description(metadata.inputs[name].source) for name in missing}
    if lacking := [name for name in missing if not lines[name]]:
        if not given and options.router is None:
            return options, []
        raise OptionError(
            f"prompts: none for {some(lacking, LISTED_NAMES)}, and no card says what for. Give "
            "every expert --prompts or --describe, or give none; only the fallback may go without"
        )
    notes = [described_note(name, str(line)) for name, line in lines.items()]
    described = options.model_copy(update={"describe": options.describe | lines})
    # The router has grown, and must still fit the budget.
    recipe_class(options.recipe).check(described, metadata)
    return described, notes


def checked_prompts(options: MergeOptions, metadata: InputMetadata) -> dict[str, list[Example]]:
    """Load the experts' examples, and encode all of them to find any that the model cannot read."""
    examples, rows = options.load_prompts(), _known_rows(metadata)
    announce(summaries(examples))
    for name, expert_examples in examples.items():
        template = metadata.chat_template(name) or metadata.chat_template(metadata.template_owner)
        encode_all(name, expert_examples, metadata.base_tokenizer, template, rows=rows)
    if rows is not None:
        for name, line in options.describe.items():
            template = metadata.chat_template(name) if stands_in_chat(options, name) else None
            check_description(name, line, metadata.base_tokenizer, template, rows)
    return examples


def _known_rows(metadata: InputMetadata) -> int | None:
    """Return the id below which the base's tokens all have an embedding row in some input.

    Return None if an adapter may bring rows, since only its weights show them. The job checks
    again.
    """
    base = metadata.inputs[BASE_NAME].tokenizer_info.ids
    rows = 0
    for model in metadata.inputs.values():
        count, info = model.config.get_text_config().vocab_size, model.tokenizer_info
        moved = [base[text] + 1 for text in info.added if text in base and info.ids[text] < count]
        rows = max(rows, count, *moved)
    # An adapter that is smaller than a 16-bit embedding holds none.
    embedding_bytes = 2 * rows * metadata.config.get_text_config().hidden_size
    adapters = (metadata.inputs[name].source for name in metadata.adapters)
    sizes = (sum(source.sizes[file] for file in source.weight_files()) for source in adapters)
    return None if any(size >= embedding_bytes for size in sizes) else rows
