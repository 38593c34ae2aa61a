"""`swin-dense inspect`, run from a checkout."""

import sys

from swin_dense.cli import main

if __name__ == "__main__":
    sys.exit(main(["inspect", *sys.argv[1:]]))
