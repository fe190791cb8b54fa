"""Start the `mediator` command without registering the package's classes with transformers.

`import mediator_hf` registers them, and so imports torch. That takes seconds, which `--help` and a
mistyped flag must not wait for. A verb that needs the Auto classes imports the registration itself.
"""

import sys
from importlib.util import find_spec, module_from_spec


def main(argv: list[str] | None = None) -> int:
    # This makes the package's modules importable, and does not run its __init__.py.
    package = sys.modules.setdefault("mediator_hf", module_from_spec(find_spec("mediator_hf")))

    from mediator_hf.cli import script
    from mediator_hf.public_names import import_public_name

    package.__getattr__ = import_public_name
    return script(argv)
