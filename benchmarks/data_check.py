"""Time the dataset check on a generated set of COCO's size: 118,000 images, 860,000 objects.

    python benchmarks/data_check.py

The images are 64 pixels wide, so that the time is the check's own and not the decoder's.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

IMAGES, OBJECTS, POINTS = 118_000, 860_000, 28


def generate_dataset(root: Path) -> None:
    random = np.random.default_rng(0)
    (root / "train").mkdir(parents=True)
    Image.fromarray(random.integers(256, size=(48, 64, 3), dtype=np.uint8)).save(root / "a.jpg")
    image_bytes = (root / "a.jpg").read_bytes()
    images = [dict(id=n, file_name=f"{n:012d}.jpg", width=64, height=48) for n in range(IMAGES)]
    for image in images:
        (root / "train" / image["file_name"]).write_bytes(image_bytes)
    categories = [dict(id=n, name=f"class {n}") for n in range(80)]
    polygons = random.uniform(10, 40, (1000, 2 * POINTS)).round(3).tolist()
    with (root / "instances_train.json").open("w") as file:
        file.write(json.dumps(dict(images=images, categories=categories))[:-1] + ',"annotations":[')
        for n in range(OBJECTS):
            item = dict(id=n, image_id=n % IMAGES, category_id=n % 80, iscrowd=0, area=702.1057)
            item |= dict(bbox=[10.25, 10.25, 29.75, 29.75], segmentation=[polygons[n % 1000]])
            file.write("," * bool(n) + json.dumps(item, separators=(",", ":")))
        file.write("]}")


def time_command(label: str, *arguments: str) -> None:
    start = time.perf_counter()
    tool = Path(__file__).parents[1] / "tools/check_data.py"
    process = subprocess.Popen([sys.executable, tool, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"{label}: {time.perf_counter() - start:.0f} s, peak {usage.ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = f"{directory}/cache"
        generate_dataset(root := Path(directory, "data"))
        print(f"JSON: {(root / 'instances_train.json').stat().st_size / 2**20:.0f} MB")
        time_command("start-up alone", "--help")
        time_command("first check", str(root))
        time_command("later checks", str(root))
