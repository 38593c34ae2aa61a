"""`swin-dense predict`, run from a checkout."""

import sys

from swin_dense.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "predict")
    sys.exit(main())
