"""`python -m caffec`."""

import sys

from caffec.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
