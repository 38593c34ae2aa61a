"""Time `swin-dense inspect` with Swin-T, as the image and the model's input grow tenfold.

python benchmarks/inspection.py [WEIGHTS]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

DEFAULT_WEIGHTS = "timm/swin_tiny_patch4_window7_224.ms_in1k"
# The image's side, and the side of the model's input. Without --tile, the config resizes to 512.
CASES = ((1024, None), (3240, None), (1024, 320), (1024, 1024))


def time_inspection(weights: str, directory: Path, image_side: int, tile: int | None) -> str:
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((image_side, image_side)).save(image := directory / "image.jpg")
    tool = Path(__file__).parents[1] / "tools/inspect_model.py"
    flags = ["--config", "upernet_swin_t", "--device", "cpu", "--out", directory, "--overwrite"]
    flags += ["--tile", str(tile)] if tile else []
    start = time.perf_counter()
    command = [sys.executable, tool, weights, image, *flags]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return (
        f"| {image_side}x{image_side} | {tile or 512}x{tile or 512} | {seconds[0]:.0f} s | "
        f"{seconds[1]:.0f} s | {usage.ru_maxrss / 2**20:.1f} GB |"
    )


if __name__ == "__main__":
    weights = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_WEIGHTS
    print("| Image | Model's input | Time | CPU time | Peak memory |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as directory:
        for case in CASES:
            print(time_inspection(weights, Path(directory), *case), flush=True)
