"""List the names that `model` takes, for /v1/models."""

import re
from collections.abc import Mapping

from mediator_hf.serving.version import Version

from .errors import field_error
from .fields import Json


def chosen_names(names: list[str], query: Mapping[str, str]) -> tuple[list[str], bool]:
    """Return the names that a query's `search`, `after` and `limit` ask for, and if more follow."""
    if (after := query.get("after")) is not None:
        if after not in names:
            raise field_error("after", "No model has this name.")
        names = names[names.index(after) + 1 :]
    search = query.get("search", "").casefold()
    names = [name for name in names if search in name.casefold()]
    if (limit := query.get("limit")) is None:
        return names, False
    if not re.fullmatch("[1-9][0-9]{0,8}", limit):
        raise field_error("limit", "It must be a whole number from 1 up.")
    return names[: int(limit)], len(names) > int(limit)


def model_entries(version: Version, names: list[str]) -> list[Json]:
    """Describe each of `names`. An expert that is not in memory has the status `unloaded`."""
    merge, unloaded = version.preparer.name, set()
    if (paged := version.paged_experts) is not None:
        experts = enumerate(version.preparer.config.expert_names)
        unloaded = {name for expert, name in experts if not paged.is_loaded(expert)}
    return [
        {
            "id": name,
            "object": "model",
            "created": version.created,
            "owned_by": "mediator",
            "parent": None if name == merge else merge,
            "max_model_len": version.preparer.context,
            "system_fingerprint": version.fingerprint,
            "status": {"value": "unloaded" if name in unloaded else "loaded"},
        }
        for name in names
    ]
