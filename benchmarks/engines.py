"""Measure the fidelity that low rank costs: python benchmarks/engines.py DATA EXPERTS WORK PART...

Each part scores a pool's merge for llama.cpp beside its usual one. No engine is needed. WORK is as
in fidelity.py.
"""

from typing import Any

from fidelity import Bench, run_parts


class EngineBench(Bench):
    def low_rank(self, pool: str) -> list[dict[str, Any]]:
        folders = [self.variant("llama.cpp", pool, target="llama.cpp"), self.headline(pool)]
        return [self.scored(folder, pool, forced=None) for folder in folders]

    def light(self) -> list[dict[str, Any]]:
        return self.low_rank("light")

    def mixed(self) -> list[dict[str, Any]]:
        return self.low_rank("mixed")


if __name__ == "__main__":
    run_parts(EngineBench, ["light", "mixed"], __doc__)
