"""`python -m tilewright info | demo | build`."""

import signal
import sys

from tilewright._cli.main import main

if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    sys.exit(main())
