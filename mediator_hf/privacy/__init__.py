"""Takes names, numbers and uncommon words out of prompts before anything is fitted to them."""

from mediator_hf.privacy.redaction import Published, Redacted, redact, with_stand_ins
from mediator_hf.privacy.words import is_garbled, is_recognisable, without_hidden

__all__ = [
    "Published",
    "Redacted",
    "is_garbled",
    "is_recognisable",
    "redact",
    "with_stand_ins",
    "without_hidden",
]
