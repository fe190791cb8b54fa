"""Takes names, numbers and uncommon words out of prompts before anything is fitted to them."""

from .redaction import Published, Redacted, redact, with_stand_ins
from .words import is_garbled, is_recognisable, without_hidden

__all__ = [
    "Published",
    "Redacted",
    "is_garbled",
    "is_recognisable",
    "redact",
    "with_stand_ins",
    "without_hidden",
]
