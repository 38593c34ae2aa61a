"""`swin-dense export`, run from a checkout."""

import sys

from swin_dense.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
