"""`swin-dense test`, run from a checkout."""

import sys

from swin_dense.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "test")
    sys.exit(main())
