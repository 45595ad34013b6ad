"""`python -m tools.serve_bench`."""

import sys

from tools.serve_bench.main import main

if __name__ == "__main__":
    sys.exit(main())
