"""`swin-dense train`, run from a checkout."""

import sys

from swin_dense.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
