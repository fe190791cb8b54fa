"""Measure how the cost of merging, adding and replacing grows with the number of adapters.

python benchmarks/many_experts.py WORK [--counts 100 1000] [--base MODEL] [--router ENCODER]

Each command runs in a fresh process. The adapters are random, and the prompts fill templates.
"""

import argparse
import json
import resource
import sys
from pathlib import Path
from typing import Any

from merge_cost import measured
from pools import BASE
from tabulate import tabulate
from tiny_adapters import write_pool

from mediator_hf import inspect

MEASURES = ("seconds", "CPU seconds", "peak GB", "written MB", "changed MB")


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def checksums(folder: Path) -> dict[str, dict[str, Any]]:
    return json.loads((folder / "checksums.json").read_bytes())["files"]


def run(name: str, out: Path, earlier: Path | None, *command: Any) -> dict[str, Any]:
    """Measure a command. Its `changed` files, unlike the `earlier` folder's, must be uploaded."""
    start, whole = cpu_seconds(), [sys.executable, "-m", "mediator_hf", *command]
    row = measured(name, [*whole, "--out", out, "--overwrite"])
    before, after = checksums(earlier) if earlier else {}, checksums(out)
    sizes = {path.name: path.stat().st_size / 1e6 for path in out.iterdir()}
    linked = {file for file in before if file in sizes and (out / file).samefile(earlier / file)}
    changed = [file for file in sizes if file not in before or before[file] != after[file]]
    return row | {
        "CPU seconds": round(cpu_seconds() - start, 1),
        "written MB": round(sum(sizes[file] for file in sizes.keys() - linked), 2),
        "changed MB": round(sum(sizes[file] for file in changed), 2),
        "of which experts": round(sum(sizes[f] for f in changed if f.startswith("expert-")), 2),
        "held-out prompts routed": str(inspect(out).router.held_out()),
    }


def measure_pool(count: int, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    work, base = arguments.work / str(count), arguments.base
    design = base, arguments.rank, arguments.modules, arguments.prompts
    first, *_ = write_pool(work / "adapters", range(count), *design)
    new, newer = write_pool(work / "later", range(count, count + 2), *design)
    merged, grown, replaced = (work / name for name in ("merged", "grown", "replaced"))
    router = ["--router", arguments.router] if arguments.router else []
    merging = "merge", "--experts-from", work / "adapters", "--base", base, *router
    adding = "--expert", f"{new.name}={new}", "--prompts", f"{new.name}={new / 'prompts.jsonl'}"
    replacing = "--replace", "--expert", f"{first.name}={newer}"
    return [
        run(f"merge {count}", merged, None, *merging),
        run(f"add to {count}", grown, merged, "add", merged, "--base", base, *adding),
        run(f"replace in {count}", replaced, grown, "add", grown, "--base", base, *replacing),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--base", default=BASE)
    parser.add_argument("--router", help="by default, the encoder that a merge chooses")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--modules", nargs="+", default=["q_proj", "v_proj"])
    parser.add_argument("--prompts", type=int, default=20, help="for each adapter, up to 48")
    arguments = parser.parse_args()
    arguments.work = arguments.work.resolve()
    pools = [measure_pool(count, arguments) for count in arguments.counts]
    print(tabulate([row for rows in pools for row in rows], "keys", "github"))
    if len(pools) > 1:
        ratios = [
            {"ratio": f"{large['merge']} / {small['merge']}"}
            | {key: round(large[key] / small[key], 2) for key in MEASURES}
            for small, large in zip(pools[0], pools[-1], strict=True)
        ]
        print(f"\n{tabulate(ratios, 'keys', 'github')}")


if __name__ == "__main__":
    main()
