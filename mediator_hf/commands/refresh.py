"""Replace the code inside a merged folder or Hub repository with this release's."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR_OR_REPO", help="a folder, or OWNER/NAME[@BRANCH]")


def run(arguments: argparse.Namespace) -> None:
    import mediator_hf

    changed = mediator_hf.refresh(arguments.model)
    print(f"Updated {', '.join(changed)}." if changed else "The code is already current.")
