"""Read a file of corrections, and redact them as any other prompts are."""

from collections import defaultdict
from collections.abc import Sequence

from mediator_hf.job.context import Job
from mediator_hf.job.expert_prompts import published_text
from mediator_hf.privacy import redact
from mediator_hf.prompts import Example
from mediator_hf.prompts.labelled import LabelledExample, LabelledSource, read_labelled
from mediator_hf.routing.corrections import Correction
from mediator_hf.routing.forms import Forms, stored_wrappers
from mediator_hf.routing.training_prompts import TrainingPrompt, conversation_of
from mediator_hf.runtime.conversations import ConversationReader
from mediator_hf.runtime.errors import DataError

# Each is stored, and every route is compared with it. More than this belong in --prompts.
MOST_CORRECTIONS = 10_000


def read_corrections(
    source: LabelledSource, names: Sequence[str], chat: bool
) -> list[LabelledExample]:
    """Return the rows that have a label, each once. A log of routes may have others too."""
    by_prompt: dict[str, LabelledExample] = {}
    for row in read_labelled(source, names, chat):
        if row.expert is not None:
            first = by_prompt.setdefault(repr([row.example.prompt, row.messages]), row)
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
    if not by_prompt:
        raise DataError(
            "no correction has a label. The right expert is read from a field or column named "
            "`expert` or `label`"
        )
    return list(by_prompt.values())


def redacted_corrections(
    job: Job, rows: Sequence[LabelledExample], forms: Forms
) -> list[Correction]:
    """Return the rows as the router reads them, in an order that shows nothing of the file's."""
    by_expert = defaultdict[str, list[Example]](list)
    for row in rows:
        # The router reads no answer, and its words must not make a prompt's count as shared.
        messages = row.example.exchange()[0] if row.example.messages else None
        by_expert[str(row.expert)].append(
            Example(row.example.prompt, messages=messages).at(row.place)
        )
    reader, corrections = ConversationReader(job.pool.tokenizer, forms.values()), []
    for name, examples in sorted(by_expert.items()):
        published = published_text(name, job.options, job.pool, stored_wrappers(forms.values()))
        for pair in zip(*redact(examples, published, job.options.seed), strict=True):
            prompt = TrainingPrompt(*(conversation_of(example, reader) for example in pair))
            # The report is published, so it names the line without the file.
            corrections.append(Correction(pair[1].place.rpartition(", ")[2], prompt, name))
    return corrections
