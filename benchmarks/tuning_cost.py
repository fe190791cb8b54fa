"""Compare tuning with running: python benchmarks/tuning_cost.py MERGE NAME=FILE ... --out OUT

Each runs in a fresh process. Running is the answer to one short prompt, with the model loaded as
`from_pretrained` does by default, which is the least memory that anyone needs for it.
"""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from merge_cost import measured
from tabulate import tabulate

from mediator_hf import tune_dry_run

RUN = """
import sys, mediator_hf, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = transformers.AutoTokenizer.from_pretrained(sys.argv[1])("What is 2 + 3?", return_tensors="pt")
for name in model.config.expert_names:
    model.generate(**ids, max_new_tokens=2, route=name)
model.generate(**ids, max_new_tokens=32)
"""


def tuning_cost(merge: str, tasks: Mapping[str, Any], out: Path, device: str = "auto") -> str:
    """Tune the merge into `out`, and return a table of what that and running it take."""
    expected = tune_dry_run(merge, tasks=tasks, device=device)
    command = [sys.executable, "-m", "mediator_hf", "tune", merge, "--out", out, "--device", device]
    rows = [
        measured("run", [sys.executable, "-c", RUN, merge]),
        measured("tune", command + [f"--task={name}={file}" for name, file in tasks.items()]),
    ]
    rows[1]["expected seconds"] = round(expected.seconds)
    rows[1]["expected GB"] = round(expected.memory_bytes / 1e9, 1)
    return tabulate(rows, "keys", "github")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("merge")
    parser.add_argument("tasks", nargs="+", metavar="NAME=FILE")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    tasks = dict(task.split("=", 1) for task in arguments.tasks)
    print(tuning_cost(arguments.merge, tasks, arguments.out))


if __name__ == "__main__":
    main()
