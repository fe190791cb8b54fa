"""Merge a tiny model of every causal LM type: python benchmarks/model_families.py [TYPE...]

A family passes `lossless` if the merge equals each expert alone, in a mixed batch and while
decoding. It passes `auto` if the merge equals stock models that hold its deltas in the same way.
tests/support/families.py has both checks.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import families

CHECKS = {"lossless": families.check_lossless, "auto": families.check_auto}


def cause(error: Exception, verbose: bool) -> str:
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)[-4:] if verbose else []
    places = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
    return " ".join([text, *places])


def outcomes(model_type: str, recipes: list[str], verbose: bool) -> dict[str, str]:
    """Return "ok" or the cause of failure, for the stock model and then for each recipe."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            pool = families.pool_of(families.tiny_model(model_type), Path(folder))
            families.generates(families.load(pool.base))
        except Exception as error:
            return {"stock": cause(error, verbose)}
        found = {"stock": "ok"}
        for recipe in recipes:
            try:
                fidelity = CHECKS[recipe](pool, Path(folder, recipe))
                found[recipe] = "ok" if fidelity is None else f"ok, fidelity {fidelity:.0f}"
            except Exception as error:
                found[recipe] = cause(error, verbose)
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--recipe", choices=CHECKS, help="default: both")
    parser.add_argument("--verbose", action="store_true", help="also say where each error arose")
    arguments, passed = parser.parse_args(), Counter[str]()
    recipes = [arguments.recipe] if arguments.recipe else list(CHECKS)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for model_type in arguments.types:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            found = outcomes(model_type, recipes, arguments.verbose)
        passed.update(step for step, text in found.items() if text.startswith("ok"))
        print(
            model_type, *(f"{step}: {text}" for step, text in found.items()), sep=" | ", flush=True
        )
    print(f"Of {len(arguments.types)} families, these pass: {dict(passed)}")


if __name__ == "__main__":
    main()
