"""Where the tests find the checkout and the repositories that earlier releases saved."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "tests" / "support"
FORMATS = ROOT / "tests" / "formats"
