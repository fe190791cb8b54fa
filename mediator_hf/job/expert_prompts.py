"""Redact a job's prompts once, and hold them as text and as token ids."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from mediator_hf.checkpoints import Pool
from mediator_hf.options import MergeOptions
from mediator_hf.privacy import Published, redact, with_stand_ins
from mediator_hf.prompts import Example, Sample, encode_all
from mediator_hf.prompts.encoding import check_description
from mediator_hf.repository.chat_templates import default_template
from mediator_hf.runtime.conversations import PLACEHOLDER, PROBE, ConversationReader

# Between them, these conversations show all that a chat template writes around its turns.
PROBE_ROLES = (("user",), ("system", "user"), ("user", "assistant", "user"))


def stands_in_chat(options: MergeOptions, name: str) -> bool:
    """Return whether everyday prompts stand in for an expert's, and are put as chat messages."""
    is_chat = not options.template if options.chat is None else options.chat
    return is_chat and name not in options.prompts


def _between_turns(reader: ConversationReader, template: str) -> list[str]:
    """Return what a template writes itself, such as a date, as prompts may come already in it."""
    rendered = (reader.render_probes(roles, template) for roles in PROBE_ROLES)
    return [piece for text in rendered if text for piece in text.split(PROBE)]


def published_text(
    name: str, options: MergeOptions, pool: Pool, stored_wrappers: Sequence[str]
) -> Published:
    """Return the text that the repository shows in any case, so that redaction can spare it."""
    tokenizer = pool.tokenizer
    layouts = [options, *options.prompts.values()]
    wrappers = [*stored_wrappers, *(layout.template for layout in layouts if layout.template)]
    halves = [half for wrapper in dict.fromkeys(wrappers) for half in wrapper.split(PLACEHOLDER)]
    expert = pool.experts.get(name, pool.base)
    templates = {text for text in (expert.chat_template, default_template(tokenizer)) if text}
    texts = [*templates, options.describe.get(name), name, name.capitalize(), *halves]
    # An added word is no marker, since it would show which prompts have it.
    tokens = [token for token in tokenizer.get_added_vocab() if not token.strip().isalnum()]
    reader = ConversationReader(tokenizer, [])
    framing = [text for template in templates for text in _between_turns(reader, template)]
    return Published([text for text in texts if text], [*halves, *tokens, *framing])


class ExpertPrompts:
    """The prompts of each expert by name, both redacted and as they were typed.

    Whatever is stored must be made from `examples` or `samples`, which are redacted. Their private
    counterparts hold the same prompts in the same seeded random order, and are only for measuring.
    The examples may have an entry for the base, but the samples never do.
    """

    def __init__(
        self,
        options: MergeOptions,
        pool: Pool,
        loaded: Mapping[str, list[Example]],
        stored_wrappers: Sequence[str] = (),
    ) -> None:
        """Redact the `loaded` prompts. `stored_wrappers` belong to a model that is being edited."""
        self._pool, self._seed = pool, options.seed
        self.examples: dict[str, list[Example]] = {}
        self.private_examples: dict[str, list[Example]] = {}
        for name, examples in loaded.items():
            published = published_text(name, options, pool, stored_wrappers)
            redacted = redact(examples, published, options.seed)
            self.examples[name], self.private_examples[name] = redacted.examples, redacted.typed
        # Text that the model cannot read is refused now, and not in the middle of the work.
        self.private_samples = self._encoded(self.private_examples)
        for name in loaded.keys() - pool.experts.keys():
            encode_all(name, loaded[name], pool.tokenizer, None, rows=self.embedding_rows)
        for name, line in options.describe.items():
            expert = pool.experts.get(name, pool.base)
            template = expert.chat_template if stands_in_chat(options, name) else None
            check_description(name, line, pool.tokenizer, template, self.embedding_rows)

    @property
    def embedding_rows(self) -> int:
        return self._pool.config.get_text_config().vocab_size

    @cached_property
    def samples(self) -> dict[str, list[Sample]]:
        """The `examples` as token ids, with a random word in place of each private one."""
        return self._encoded(
            {name: with_stand_ins(examples, self._seed) for name, examples in self.examples.items()}
        )

    def _encoded(self, examples: Mapping[str, list[Example]]) -> dict[str, list[Sample]]:
        return {
            name: encode_all(
                name,
                examples[name],
                self._pool.tokenizer,
                expert.chat_template,
                next(iter(expert.end_tokens), None),
                self.embedding_rows,
            )
            for name in examples
            if (expert := self._pool.experts.get(name)) is not None
        }
