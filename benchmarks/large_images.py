"""`--tile` on generated large images: `python benchmarks/large_images.py [loader] [scores]`."""

import argparse
import functools
import tempfile
from pathlib import Path

import cv2
import numpy as np
from mmengine.registry import DATASETS, init_default_scope
from tables import print_table

import swin_dense
from swin_dense.config import tiling
from swin_dense.config.loading import load_config
from swin_dense.datasets.reader import read_dataset
from swin_dense.tasks import get_task
from swin_dense.utils.timing import time_interleaved

# Quick enough for a CPU: a narrow head, and few proposals.
FEW_PROPOSALS = {
    "model.train_cfg.rcnn.sampler.num": 32,
    "model.train_cfg.rpn_proposal.max_per_img": 100,
    "model.test_cfg.rpn.max_per_img": 100,
}
CASES = {
    "cracks": ("semantic_fpn_swin_t", "mIoU", {}),
    "specks": ("mask_rcnn_swin_t", "coco/bbox_mAP_50", FEW_PROPOSALS),
}


def write_dataset(root, case, width, height, images):
    """Write textured images with 5-pixel cracks as masks, or 14-pixel discs as YOLO boxes."""
    random = np.random.default_rng(0)
    for index in range(images + 1):
        split = "val" if index == images else "train"
        texture = random.integers(90, 200, (height // 24, width // 24, 3), dtype=np.uint8)
        image = cv2.resize(texture, (width, height), interpolation=cv2.INTER_CUBIC)
        mask, lines = np.zeros((height, width), np.uint8), []
        for _ in range(max(2, width * height // 30_000)):
            x, y = random.integers(10, (width - 10, height - 10)).tolist()
            if case == "cracks":
                steps = random.normal(random.normal(0, 12, 2), 6, (16, 2))
                cv2.polylines(
                    mask, [(steps.cumsum(0) + np.array([x, y])).astype(np.int32)], False, 1, 3
                )
            else:
                cv2.circle(mask, (x, y), 7, 1, -1)
                lines.append(
                    f"0 {(x + 0.5) / width} {(y + 0.5) / height} {14 / width} {14 / height}"
                )
        image[mask > 0] //= 4
        for directory in ("images", "labels"):
            (root / directory / split).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(root / f"images/{split}/{index}.jpg"), image)
        if case == "cracks":
            cv2.imwrite(str(root / f"labels/{split}/{index}.png"), mask)
        else:
            (root / f"labels/{split}/{index}.txt").write_text("\n".join(lines))
    (root / "classes.txt").write_text("background\ncrack" if case == "cracks" else "speck")
    return root


def time_loader(directory):
    rows = []
    for case, (name, *_) in CASES.items():
        samplers = {}
        for size, tile in (((6000, 4000), 512), ((512, 512), None)):
            config = load_config(name, {"work_dir": str(directory / case)})
            task = get_task(config)
            data = read_dataset(
                write_dataset(directory / f"{case}{tile}", case, *size, 3), task.name
            )
            task.configure_dataset(config, data, data.spec, "val")
            if tile:
                tiling.configure_crop_training(config, tile, data.image_format)
            else:
                task.set_image_size(config, 512, 512)
            init_default_scope(config.default_scope)
            dataset = DATASETS.build(config.train_dataloader.dataset)
            samplers[tile] = functools.partial(lambda d: d[np.random.randint(len(d))], dataset)
        rows.append([case, *map(str, time_interleaved(samplers, 200, warm_up=20).values())])
    print_table(["ms for a sample", "crop of 6000x4000", "image of 512x512"], rows)


def compare_metrics(directory, steps):
    rows = []
    for case, (name, key, options) in CASES.items():
        data = write_dataset(directory / case, case, 1024, 768, 6)
        rows.append([f"{case}, `{name}`, {key}"])
        for index, size in enumerate(({"image_size": (128, 128)}, {"tile": 128})):
            shared = {"data": data, "work_dir": directory / f"{case}{index}"}
            run = swin_dense.train(
                name, max_iters=steps, seed=0, cfg_options=options, **size, **shared
            )
            rows[-1].append(f"{run.metrics[key]:.3g}")
        rows[-1].append(f"{swin_dense.evaluate(run.best, **shared)[key]:.3g}")
    print_table(["", "resized", "`--tile`", "`test` of that"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["loader", "scores"])
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    for part in args.parts:
        with tempfile.TemporaryDirectory() as directory:
            time_loader(Path(directory)) if part == "loader" else compare_metrics(
                Path(directory), args.steps
            )


if __name__ == "__main__":
    main()
