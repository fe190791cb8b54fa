"""Name the files of a merged repository."""

import shutil
from collections.abc import Iterable
from pathlib import Path

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = "model-?????-of-?????.safetensors"
GENERATION_CONFIG = "generation_config.json"
CARD, REPORT = "README.md", "report.json"
PICTURES = ("conflict.png", "bytes.png")
# Every copy of the weights takes these along, an export too.
TOKENIZER_FILES = (
    "tokenizer*",
    "tokenization*.py",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*",
)
LICENCE_FILES = ("LICEN[CS]E*", "NOTICE*", "USE_POLICY*", "COPYING*")
# With those that describe the merge: all but the weights, the code and the two configs.
SIDE_FILES = (
    CARD,
    "recipe.yaml",
    REPORT,
    *PICTURES,
    "expert_chat_templates.json",
    *TOKENIZER_FILES,
    *LICENCE_FILES,
)


def copy_files(
    patterns: Iterable[str], source: Path, target: Path, overwrite: bool = True
) -> list[str]:
    """Returns the names of the files that match."""
    paths = (path for pattern in patterns for path in source.glob(pattern) if path.is_file())
    names = sorted({path.relative_to(source).as_posix() for path in paths})
    for name in names:
        path, copy = source / name, target / name
        if not copy.exists() or (overwrite and not copy.samefile(path)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    return names
