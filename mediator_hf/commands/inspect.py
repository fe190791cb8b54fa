"""Show a merged model's experts, sizes, fidelity, plan and router, or verify its files."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR_OR_REPO", help="a merged model")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument("--all", action="store_true", help="list every expert and note of many")
    parser.add_argument(
        "--verify", action="store_true", help="check the hash of every file of a merge or an export"
    )


def run(arguments: argparse.Namespace) -> None:
    import mediator_hf
    from mediator_hf.repository.reader import MergedRepository
    from mediator_hf.repository.report.report import REPORT_FILE
    from mediator_hf.repository.storage.checksums import CHECKSUMS
    from mediator_hf.repository.storage.verification import verdict, verify

    if arguments.verify:
        merged = MergedRepository(arguments.model)
        # An export has no report to show.
        if merged.has(CHECKSUMS) and not merged.has(REPORT_FILE):
            count = verify(merged)
            print(json.dumps({"verified_files": count}) if arguments.json else verdict(count))
            return
    found = mediator_hf.inspect(arguments.model, verify=arguments.verify)
    found.shows_all = arguments.all
    print(found.to_json() if arguments.json else found)
