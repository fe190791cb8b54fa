"""Read a file of corrections, and redact them as any other prompts are."""

from collections.abc import Sequence
from functools import cache

from mediator_hf.job.context import Job
from mediator_hf.job.expert_prompts import published_text
from mediator_hf.merging.preflight import announce
from mediator_hf.privacy import redact
from mediator_hf.prompts import Example
from mediator_hf.prompts.labelled import LabelledExample, LabelledSource, read_labelled
from mediator_hf.routing.corrections import Correction
from mediator_hf.routing.forms import Forms, stored_wrappers
from mediator_hf.routing.training_prompts import TrainingPrompt, conversation_of
from mediator_hf.runtime.conversations import ConversationReader, text_of
from mediator_hf.runtime.errors import DataError

# Each is stored, and every route is compared with it. More than this belong in --prompts.
MOST_CORRECTIONS = 10_000


def read_corrections(
    source: LabelledSource, names: Sequence[str], chat: bool
) -> list[LabelledExample]:
    """Return the rows that have a label, each once. A log of routes may have others too."""
    rows = read_labelled(source, names, chat)
    labelled = [row for row in rows if row.expert is not None]
    if not labelled:
        raise DataError(
            "no correction has a label. The right expert is read from a field or column named "
            "`expert` or `label`"
        )
    by_prompt: dict[str, LabelledExample] = {}
    for row in labelled:
        sent = row.messages or [{"role": "user", "content": row.example.prompt}]
        words = repr([(turn["role"], text_of(turn).split()) for turn in sent])
        first = by_prompt.setdefault(words, row)
        if first.expert != row.expert:
            raise DataError(
                f"{row.place}: this prompt is for {row.expert}, but the same one at "
                f"{first.place} is for {first.expert}"
            )
        if len(by_prompt) > MOST_CORRECTIONS:
            raise DataError(
                f"{row.place}: there are more than {MOST_CORRECTIONS:,} corrections. Give so many "
                "labelled prompts with --prompts"
            )
    skipped = f"{len(rows):,} rows read, {len(rows) - len(labelled):,} skipped for having no label"
    announce([f"Corrections: {skipped}; {len(by_prompt):,} distinct ones kept."])
    return list(by_prompt.values())


def redacted_corrections(
    job: Job, rows: Sequence[LabelledExample], forms: Forms
) -> list[Correction]:
    """Return the rows as the router reads them.

    Each is redacted alone. It is stored alone too, so a name that recurs in a few would show if it
    were spared as part of the subject. A prompt then also reads the same in every file, which is
    how a later correction finds the one that it replaces.
    """
    reader = ConversationReader(job.pool.tokenizer, forms.values())
    wrappers, corrections = stored_wrappers(forms.values()), []
    published = cache(lambda name: published_text(name, job.options, job.pool, wrappers))
    for row in rows:
        messages = row.example.exchange()[0] if row.example.messages else None
        asked, name = Example(row.example.prompt, messages=messages), str(row.expert)
        [redacted], [typed] = redact([asked], published(name), job.options.seed)
        prompt = TrainingPrompt(conversation_of(redacted, reader), conversation_of(typed, reader))
        # The report is published, so it names the line without the file.
        corrections.append(Correction(row.place.rpartition(", ")[2], prompt, name))
    return corrections
