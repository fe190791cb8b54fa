"""Ship the runtime's code with a repository, and recognise code that any release has shipped."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from mediator_hf import runtime
from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.files import ENTRY, TOKENIZER_FILES

from .migrate import format_1_code

RUNTIME = Path(runtime.__file__).parent
AUTO_MAP = {
    "AutoConfig": f"{Path(ENTRY).stem}.MediatorConfig",
    "AutoModelForCausalLM": f"{Path(ENTRY).stem}.MediatorForCausalLM",
}
# The files that a config.json has named in any format, the baselines' included.
ENTRY_FILES = (
    ENTRY,
    "configuration_mediator.py",
    "modeling_mediator.py",
    "modeling_btx.py",
    "modeling_gated.py",
    "modeling_wemoe.py",
)
ENTRY_TEMPLATE = '''\
"""Define the classes that config.json names. mediator-hf writes this file for each repository."""

from typing import TYPE_CHECKING

from .configuration_mediator import MediatorConfig as BaseConfig
from .modeling_mediator import MediatorForCausalLM as BaseModel

# transformers ships the files that are imported. It looks at a file's imports only when it first
# downloads that file, but reads this one every time, so naming all lets a cut-off download finish.
if TYPE_CHECKING:
{imports}


class MediatorConfig(BaseConfig):
    pass


class MediatorForCausalLM(BaseModel):
    config_class = MediatorConfig


MediatorConfig.register_for_auto_class()
MediatorForCausalLM.register_for_auto_class("AutoModelForCausalLM")
'''
# Enough for any source file, report or card. A stranger's file of that name may be of any size.
READ_BYTES = 10_000_000


def shipped_code(config: Any) -> dict[str, bytes]:
    """Return the Python files, by name, that a repository with this config needs."""
    # It imports the readers of checkpoints, which loading a model should not wait for.
    from .optional_code import optional_layer_files

    modules = {"modeling_mediator", *optional_layer_files(config)}
    if (router := config.router) is not None:
        if (module := f"{router['kind']}_router") not in (path.stem for path in RUNTIME.iterdir()):
            raise RepositoryError(
                f"config.json names the router {router['kind']!r}, which this release does not "
                "have. Upgrade mediator-hf."
            )
        modules.add(module)
        if router.get("encoder"):
            modules.add("sentence_encoder")
    roots = [RUNTIME / f"{module}.py" for module in modules]
    imported = {Path(file) for root in roots for file in get_relative_import_files(root)}
    files = sorted({*roots, *imported})
    imports = "\n".join(f"    from .{file.stem} import *" for file in files)
    entry = ENTRY_TEMPLATE.format(imports=imports).encode()
    return {ENTRY: entry} | {file.name: file.read_bytes() for file in files}


def save_config_and_code(config: Any, folder: Path) -> list[str]:
    """Write them for a repository that will get checksums, and return the names of the code."""
    code = shipped_code(config)
    for name, content in code.items():
        (folder / name).write_bytes(content)
    config.architectures, config.auto_map = ["MediatorForCausalLM"], dict(AUTO_MAP)
    config.has_checksums = True
    config.save_pretrained(folder)
    return list(code)


def start_of(path: Path) -> str:
    """Return the first part of a text file, or nothing if it cannot be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open(encoding="utf-8", errors="replace") as file:
                return file.read(READ_BYTES)
    return ""


def is_model_code(name: str) -> bool:
    """Return whether a file that mediator-hf wrote is the model's code, and not the tokenizer's."""
    return name.endswith(".py") and not any(fnmatchcase(name, p) for p in TOKENIZER_FILES)


def earlier_code(
    present: Collection[str], listed: Iterable[str], read: Callable[[str], str]
) -> set[str]:
    """Return which of a repository's `present` files are code that some release put there.

    That is the code `listed` in its checksums, and all that its entry files import, which
    `read(name)` gives the text of. Any other errors.py or handler.py is the owner's.
    """
    found: set[str] = set()
    waiting = {*ENTRY_FILES, *format_1_code(present)} & {*present}
    while waiting:
        found.add(name := waiting.pop())
        modules = re.findall(r"(?m)^\s*from \.(\w+) import", read(name))
        waiting |= {f"{module}.py" for module in modules}.intersection(present) - found
    return found | set(filter(is_model_code, {*listed} & {*present}))


def earlier_code_in(folder: Path, listed: Iterable[str] = ()) -> set[str]:
    present = [path.name for path in folder.glob("*.py")]
    return earlier_code(present, listed, lambda name: start_of(folder / name))
