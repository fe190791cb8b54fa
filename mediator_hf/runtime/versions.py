"""Refuses a transformers that is too old or too new, before using it fails obscurely."""

import transformers
from packaging.version import Version

from .errors import VersionError

OLDEST_TRANSFORMERS = "5.17"


def check_transformers() -> None:
    if Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release:
        raise VersionError(
            f"This model needs transformers {OLDEST_TRANSFORMERS} or later, but "
            f"{transformers.__version__} is installed. Run `pip install -U transformers`."
        )


def unsupported_loading(written_with: str | None) -> VersionError:
    """Return the error for a transformers that no longer calls the hook which loads the deltas."""
    return VersionError(
        f"transformers {transformers.__version__} loads models in a way that this model's code "
        "does not know. The repository is not damaged. Install transformers "
        f"{written_with or OLDEST_TRANSFORMERS}, with which it works, or upgrade mediator-hf and "
        "run `mediator refresh` on the repository."
    )
