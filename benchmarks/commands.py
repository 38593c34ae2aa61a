"""Time each command as a process, on 1 image and on many: start-up, reading and writing included.

python benchmarks/commands.py [COMMAND...] [--images 1000] [--config CONFIG] [--image-size H W]

The default model is tiny, so that all else shows. `train` takes one step, on a training split of
that many images. "Outside the model" leaves out the time in `test_step`.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tables import print_table

from swin_dense.datasets.synthetic import write_shapes_dataset

TINY_CONFIG = Path(__file__).parents[1] / "tests/configs/tiny_mask_rcnn.py"
DATA_COMMANDS = ("check-data", "train", "test", "predict")
# The console script, which also prints the duration of each call of the model.
PROGRAM = """
import sys, time
from swin_dense.cli import main
from swin_dense.compat.patching import wrap_attribute

def add_timer(step):
    def run_step(*arguments):
        start = time.perf_counter()
        outputs = step(*arguments)
        print(f"model_seconds={time.perf_counter() - start:f}")
        return outputs
    return run_step

wrap_attribute("mmengine.model.base_model.base_model", "BaseModel.test_step", add_timer)
sys.exit(main())
"""


def time_command(arguments, directory):
    """Return the process's elapsed seconds, and those outside the model."""
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, *map(str, arguments)],
        env=os.environ | {"XDG_CACHE_HOME": str(directory / "cache")},
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - start
    assert process.returncode == 0, process.stderr
    model_times = re.findall(r"model_seconds=([\d.]+)", process.stdout)
    return f"{seconds:.1f}", f"{seconds - sum(map(float, model_times)):.1f}" if model_times else ""


def list_commands(directory, config, image_size):
    """Return the arguments of each command. Those after `train` need its checkpoint."""
    data, run = directory / "data", directory / "run"
    checkpoint, size = run / "best.pth", ["--image-size", *image_size]
    one_step = "--max-iters", 1, "--pretrained", "none"
    return {
        "--help": ["--help"],
        "configs": ["configs"],
        "check-data": ["check-data", data],
        "train": ["train", config, "--data", data, "--work-dir", run, *one_step, *size],
        "test": ["test", checkpoint, "--data", data, "--split", "train", "--work-dir", run],
        "predict": ["predict", checkpoint, data / "images/train", "--out", directory / "out"],
        "export": ["export", checkpoint, "--out", directory / "model.onnx"],
        "benchmark": ["benchmark", config, "--rounds", 1, *size],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", help="default: all")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--config", default=TINY_CONFIG)
    parser.add_argument("--image-size", type=int, nargs=2, default=(64, 64))
    args = parser.parse_args()
    counts, rows = sorted({1, args.images}), {}
    with tempfile.TemporaryDirectory() as root:
        for count in counts:
            directory = Path(root, str(count))
            write_shapes_dataset(directory / "data", train=count, val=1)
            for name, arguments in list_commands(directory, args.config, args.image_size).items():
                is_selected = name == "train" or name in args.commands or not args.commands
                if is_selected and (count == 1 or name in DATA_COMMANDS):
                    rows.setdefault(name, []).extend(time_command(arguments, Path(root)))
    header = [text for n in counts for text in (f"{n:,} image{'s' * (n > 1)}", "outside the model")]
    cells = [[f"`{name}`", *row, *[""] * (len(header) - len(row))] for name, row in rows.items()]
    print_table(["Seconds", *header], cells)


if __name__ == "__main__":
    main()
