"""Compile an answer's form with llguidance, and follow an answer through it token by token."""

import asyncio
import re
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import torch
from llguidance import LLMatcher
from torch import Tensor

from mediator_hf.notes import one_line
from mediator_hf.serving.api.errors import RequestError
from mediator_hf.serving.vocabulary import Vocabulary

from .form import AnswerForm

TRIAL_SECONDS = 10
REMEMBERED_GRAMMARS = 4096
# Schemas are compiled in turn, so that slow ones hold up no other kind of request.
COMPILER = ThreadPoolExecutor(1, "grammar")
# These are the hashes of the grammars that have passed their trial, the latest last.
_passed: OrderedDict[bytes, None] = OrderedDict()


def _refusal(param: str, cause: str) -> RequestError:
    """Return the error for a schema. llguidance's `cause` may go on to quote the whole grammar."""
    cause = re.split(r"\n *\d+ \||\n<state>", re.sub(r"^at \d+\(\d+\): ", "", cause))[0]
    message = f"{param}: The schema cannot be enforced: {one_line(cause, 300)}."
    if "Unimplemented" in cause or "Unknown format" in cause or "oneOf" in cause:
        message += ' With `"strict": false`, such keywords are passed over.'
    return RequestError(message, param, "invalid_json_schema")


class Matcher:
    """The place of one answer in its grammar. Its methods raise RequestError at a dead end."""

    def __init__(self, grammar: "Grammar") -> None:
        self.param, self.state = grammar.param, grammar.compiled.deep_copy()

    def allowed(self) -> Tensor:
        """Return whether each token may come next, as [vocabulary]."""
        mask = self.state.compute_logit_bias()
        self._check()
        return torch.frombuffer(bytearray(mask), dtype=torch.uint8).bool()

    def take(self, token: int) -> None:
        """Go on by one token."""
        self.state.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self.state.is_error():
            raise _refusal(self.param, self.state.get_error())


@dataclass(frozen=True)
class Grammar:
    """The grammar that the field `param` asks for, as Lark `text` and `compiled`.

    `end_tokens` are all that can end its answers, and none comes before an answer is whole.
    """

    param: str
    text: str
    compiled: LLMatcher
    end_tokens: list[int]


async def compiled(form: AnswerForm, vocabulary: Vocabulary, end_tokens: Sequence[int]) -> Grammar:
    """Return a form's grammar, or raise RequestError if its schemas cannot be enforced."""
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(COMPILER, _compile, form, vocabulary, end_tokens)


def _compile(form: AnswerForm, vocabulary: Vocabulary, end_tokens: Sequence[int]) -> Grammar:
    if (tokens := vocabulary.for_grammars()) is None:
        message = f"{form.param}: llguidance cannot read this model's tokenizer."
        raise RequestError(message, form.param)
    # An ordinary token may be a part of the JSON. llguidance adds the tokenizer's own end token.
    ends = [end for end in end_tokens if tokens.is_special_token(end) and end != tokens.eos_token]
    text = form.lark(vocabulary.special_id, ends)
    _try_apart(text, form.param)
    grammar = Grammar(
        form.param, text, LLMatcher(tokens, text, log_level=0), [*ends, tokens.eos_token]
    )
    Matcher(grammar).allowed()
    return grammar


def _try_apart(text: str, param: str) -> None:
    """Compile a grammar that is new in another process, which may crash or take too long."""
    if (key := sha256(text.encode()).digest()) in _passed:
        _passed.move_to_end(key)
        return
    try:
        trial = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("trial.py")],
            input=text.encode(),
            capture_output=True,
            timeout=TRIAL_SECONDS,
            # A signal for the server's group of processes is not for this one.
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise _refusal(param, f"it takes more than {TRIAL_SECONDS} seconds to compile") from None
    if b"ModuleNotFoundError" in trial.stderr:
        raise RuntimeError(f"A grammar could not be tried: {trial.stderr.decode(errors='replace')}")
    if trial.returncode:
        raise _refusal(param, "it is too large, or its references are nested too deeply")
    if trial.stdout:
        raise _refusal(param, trial.stdout.decode())
    _passed[key] = None
    if len(_passed) > REMEMBERED_GRAMMARS:
        _passed.popitem(last=False)
