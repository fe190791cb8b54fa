"""Tell from its name what each tensor in a PEFT adapter's file is for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.wording import some

# A file written from a state dict keeps the adapter's name after each of PEFT's own modules.
_NAME = r"(?:\.(?P<adapter>(?!weight$|bias$)[^.]+))?"
_LORA = re.compile(
    rf"(?P<path>.+?)(?P<nested>(?:\.base_layer)*)"
    rf"\.lora_(?:embedding_)?(?P<role>A|B|magnitude_vector){_NAME}(?:\.weight)?"
)
_TOKENS = re.compile(
    rf"(?P<path>.+?)(?:\.token_adapter)?\.trainable_tokens_(?P<role>delta|original){_NAME}"
)
_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


@dataclass(frozen=True)
class AdapterKey:
    """This says what one tensor of an adapter's file is for.

    Its `kind` is "lora" for a factor or a DoRA magnitude, "tokens" for trained rows of an
    embedding, "whole" for a tensor that was saved whole, and "original" for PEFT's frozen copy of
    such a one. `path` names the adapted module, or the whole tensor, in the model that was trained.
    """

    key: str
    kind: Literal["lora", "tokens", "whole", "original"]
    path: str
    role: str = ""  # of a LoRA tensor: A, B or magnitude_vector
    depth: int = 0  # PEFT wraps a module again for each further parameter that it targets


def parse_adapter_keys(keys: Iterable[str]) -> list[AdapterKey]:
    """Sort out the keys of an adapter's file. A file of several adapters is refused."""
    paths = {key: key.removeprefix("base_model.model.") for key in keys}
    matches = {key: _LORA.fullmatch(path) or _TOKENS.fullmatch(path) for key, path in paths.items()}
    names = sorted({match["adapter"] for match in matches.values() if match and match["adapter"]})
    if len(names) > 1:
        raise CheckpointError(
            f"its file holds several adapters ({some(names)}); save one with PEFT's "
            "save_pretrained()"
        )
    copy = re.compile(rf"\.modules_to_save(\.{re.escape((names or ['default'])[0])})?(?=\.)")
    parsed = []
    for key, path in paths.items():
        match = matches[key]
        if match is None:
            plain = _WRAPPER.sub("", copy.sub("", path))
            parsed.append(
                AdapterKey(key, "original" if ".original_module." in path else "whole", plain)
            )
        elif match.re is _LORA:
            module, depth = _WRAPPER.sub("", match["path"]), match["nested"].count(".")
            parsed.append(AdapterKey(key, "lora", module, match["role"], depth))
        elif match["role"] == "delta":
            parsed.append(AdapterKey(key, "tokens", match["path"]))
    return parsed
