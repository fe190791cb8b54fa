"""Refuses a transformers that is too old, before importing from it fails obscurely."""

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
