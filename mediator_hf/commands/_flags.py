"""Define the flags that several verbs share."""

import argparse
from typing import Any

from mediator_hf.runtime.errors import OptionError

SWITCHES = ("chat", "allow_distant", "run_code", "trust_remote_code")
FORMS = {
    "--expert": "NAME=LOCATION, such as math=./math (--experts-from takes a folder of them)",
    "--describe": 'NAME=TEXT, such as math="maths word problems"',
    "--adapter-base": "NAME=EXPERT, such as math=chat",
}


def add_option_flag(group: argparse._ActionsContainer, key: str, text: str | None) -> None:
    """Add the flag for one option of a merge. Unless it is typed, its value is None."""
    kind: dict[str, Any] = {"action": "store_true"} if key in SWITCHES else {}
    if key == "adapter_base":
        kind = {"action": "append", "metavar": "NAME=EXPERT"}
    if key in ("experts_from", "prompts_from"):
        kind = {"metavar": "DIR"}
    if key == "without":
        kind = {"action": "append", "metavar": "EXPERT"}
    if key == "accept_loss":
        kind = {"action": "append", "metavar": "CAUSE"}
    if key == "template":
        # Shells pass \n on as two characters.
        kind["type"] = lambda typed: typed.replace("\\n", "\n")
    group.add_argument("--" + key.replace("_", "-"), default=None, help=text, **kind)


def add_describe_flag(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--describe",
        action="append",
        metavar="NAME=TEXT",
        help="one line on what an expert is asked, beside its prompts or in their place; the card "
        "shows it",
    )


def add_output_flags(group: argparse._ActionsContainer, required: bool = True) -> None:
    group.add_argument("--out", required=required, metavar="DIR", help="the folder to write")
    group.add_argument("--overwrite", action="store_true", help="replace an earlier output")


def add_publishing_flags(group: argparse._ActionsContainer) -> None:
    group.add_argument("--push-to-hub", metavar="REPO", help="also publish it as OWNER/NAME")
    group.add_argument("--private", action="store_true", help="make that repository private")
    group.add_argument(
        "--allow-private-inputs",
        action="store_true",
        help="publish in a public repository even if an input is private or gated",
    )


def publishing_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags of `add_publishing_flags` as keyword arguments."""
    if arguments.private and not arguments.push_to_hub:
        raise OptionError("--private needs --push-to-hub")
    return {
        key: getattr(arguments, key) for key in ("push_to_hub", "private", "allow_private_inputs")
    }


def named_values(flag: str, pairs: list[str]) -> dict[str, str]:
    """Return the NAME=VALUE arguments of a repeated flag as a mapping."""
    values: dict[str, str] = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not value:
            form = FORMS.get(flag, "NAME=LOCATION, such as math=./math")
            raise OptionError(f"{flag} takes {form}; got {pair!r}")
        if name in values:
            raise OptionError(f"{flag} {name} is given twice")
        values[name] = value
    return values
