"""`python -m toolkit`: the command line from a plain checkout."""

import sys

from toolkit.cli import main

if __name__ == "__main__":
    sys.exit(main())
