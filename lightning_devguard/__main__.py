"""`python -m lightning_devguard` is the `lightning-devguard` command."""

import sys

from lightning_devguard.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
