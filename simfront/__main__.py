"""`python -m simfront`."""

import sys

from simfront.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
