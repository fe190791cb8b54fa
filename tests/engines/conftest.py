"""Runs under `make test-engines`, where vLLM and llama.cpp are installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
