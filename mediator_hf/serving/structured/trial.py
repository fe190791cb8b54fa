"""Compile the grammar on standard input, and print what is wrong with it, if anything is.

The server runs this file in a process of its own before it compiles a client's schema, since a
long chain of references overflows llguidance's stack, which no handler could catch.
"""

import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher

# What fits in this stack fits in that of any thread of the server or of vLLM.
STACK_BYTES = 2**20
MEMORY_BYTES = 2**31


def main() -> None:
    with suppress(ImportError, OSError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    grammar, faults = sys.stdin.buffer.read().decode(), list[str]()
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=lambda: faults.append(LLMatcher.validate_grammar(grammar)))
    thread.start()
    thread.join()
    sys.stdout.buffer.write(faults[0].encode())


if __name__ == "__main__":
    main()
