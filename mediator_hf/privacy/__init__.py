"""Take names, numbers and uncommon words out of prompts before anything is fitted to them."""

from .redaction import Published, Redacted, redact, with_stand_ins
from .words import fingerprint, is_garbled, is_mostly_shown, is_recognisable, without_hidden

__all__ = [
    "Published",
    "Redacted",
    "fingerprint",
    "is_garbled",
    "is_mostly_shown",
    "is_recognisable",
    "redact",
    "with_stand_ins",
    "without_hidden",
]
