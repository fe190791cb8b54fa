import sys

from mediator_hf.cli import script

if __name__ == "__main__":
    sys.exit(script())
