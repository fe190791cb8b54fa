"""Write one answer with generate(), for the settings and models that cannot join a batch."""

from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import LogitsProcessorList, StoppingCriteriaList

from mediator_hf.runtime.configuration_mediator import SAMPLING_DEFAULTS
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.row_settings import WARPERS
from mediator_hf.serving.pausing import PAUSES

from .backbone import Backbone
from .processors import SomeTokenIsLeft, added_steps
from .sequence import Sequence

# This is the sequence that a thread is writing, if it writes one alone.
WRITING: ContextVar[Sequence | None] = ContextVar("mediator_writing", default=None)


def pass_on_logits(model: Any, args: Any, output: Any) -> None:
    """Give the thread's sequence its logits, as a forward hook. A processor sees them changed."""
    if (sequence := WRITING.get()) is not None:
        sequence.note_logits(output.logits[0, -1])


class DrawingFrom(TorchFunctionMode):
    """A mode in which one thread samples from `generator`. generate() takes no generator."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.multinomial:
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)


class Streamer:
    """A streamer for generate() that writes to a sequence. Its first tokens are the prompt."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence, self.has_prompt = sequence, False

    def put(self, tokens: Tensor) -> None:
        if self.has_prompt:
            for token in tokens.flatten().tolist():
                if not self.sequence.over:
                    self.sequence.write(token)
        self.has_prompt = True

    def end(self) -> None:
        pass


def write_alone(backbone: Backbone, tokenizer: Any, sequence: Sequence) -> None:
    """Write the rest of a sequence and end it, with an error if anything fails."""
    if sequence.over:
        return
    writing = WRITING.set(sequence)
    try:
        _generate(backbone, tokenizer, sequence)
    except OptionError as error:
        sequence.end(error)
    except (ValueError, OverflowError) as error:
        sequence.end(OptionError(f"generation_config: {error}"))
    except Exception as error:
        sequence.end(error)
    WRITING.reset(writing)
    sequence.end()


def _generate(backbone: Backbone, tokenizer: Any, sequence: Sequence) -> None:
    generation, settings = sequence.generation, dict(sequence.generation.settings)
    ids = torch.tensor([sequence.tokens], device=backbone.device)
    if not settings["do_sample"]:
        # generate() would warn of them.
        settings |= {name: SAMPLING_DEFAULTS[name] for name in WARPERS}
    if shortest := settings.get("min_new_tokens"):
        still_due = max(shortest - len(sequence.written), 0)
        settings["min_new_tokens"] = min(still_due, sequence.remaining)
    # Which of several rows is the answer is known only at the end.
    streams = settings.get("num_beams", 1) == 1
    if not streams and len(generation.end_tokens) >= backbone.text_config.vocab_size:
        raise ValueError("eos_token_id leaves no token for the beams to go on with.")
    # The server finds stop strings in a stream, but beams must look for themselves.
    stop = [] if streams else generation.stop

    def is_over(rows: Tensor, scores: Any, **_: Any) -> Tensor:
        PAUSES.give_way()
        # A character has at most four bytes, and a token at least one.
        start = max(ids.shape[1], rows.shape[1] - 4 * max(map(len, stop), default=0))
        texts = tokenizer.batch_decode(rows[:, start:]) if stop else [""] * len(rows)
        over = [sequence.over or any(string in text for string in stop) for text in texts]
        return torch.tensor(over, device=rows.device)

    # The mode slows every operation a little, so only a seed is worth it.
    seeded = settings["do_sample"] and generation.seed is not None
    drawing = DrawingFrom(sequence.generator) if seeded else nullcontext()
    streamer = Streamer(sequence)
    steps = LogitsProcessorList([*added_steps(sequence), SomeTokenIsLeft(generation)])
    with backbone.running(backbone.context(generation.route)), PAUSES.computing(), drawing:
        rows = backbone.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=sequence.remaining,
            max_length=None,
            eos_token_id=generation.end_tokens or None,
            stop_strings=None,
            num_return_sequences=1,
            logits_processor=steps,
            stopping_criteria=StoppingCriteriaList([is_over]),
            streamer=streamer if streams else None,
            tokenizer=tokenizer,
            return_dict_in_generate=False,
            # Compiled graphs cannot see the route.
            disable_compile=True,
            **settings,
        )
    if not streams:
        streamer.put(ids)
        streamer.put(rows[0, ids.shape[1] :])
