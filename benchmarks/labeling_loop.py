"""Measures the labeling loop and the search for label errors, on a dataset in COCO's layout.

    python benchmarks/labeling_loop.py DIR WORK_DIR

The dataset's own labels replace a person's corrections. Finished training runs are reused.
"""

import argparse
import copy
import csv
import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from pycocotools import mask as rle
from scipy.stats import spearmanr

ROOT = Path(__file__).parents[1]
TRAIN_FLAGS = "--max-iters", 120, "--val-every", 120, "--image-size", 192, 256, "--seed", 0
LABELED_COUNT, CORRECTED_COUNT, ERRORS_PER_TYPE = 2, 4, 4
ERROR_TYPES = "missing label", "wrong class", "misplaced box", "no object"


def run_tool(name, *arguments):
    command = [sys.executable, ROOT / f"tools/{name}.py", *arguments]
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def train_model(work_dir, *directories):
    """Train unless `work_dir` has a finished run, print its scores, and return its checkpoint."""
    if not (work_dir / "best.pth").exists():
        data = [flag for directory in directories for flag in ("--data", directory)]
        data += ["--val-data", work_dir.with_name("val")]
        config = ROOT / "benchmarks/narrow_mask_rcnn.py"
        run_tool("train", config, *data, "--work-dir", work_dir, *TRAIN_FLAGS)
    rows = map(json.loads, (work_dir / "history.jsonl").read_text().splitlines())
    scores = [row["val"] for row in rows if "val" in row][-1]
    box, mask = (scores[f"coco/{name}_mAP"] for name in ("bbox", "segm"))
    print(f"{work_dir.name}: box mAP {box:.3f}, mask mAP {mask:.3f}", flush=True)
    return work_dir / "best.pth"


def write_subset(directory, image_directory, content, images, with_labels=True):
    directory.mkdir(parents=True, exist_ok=True)
    for image in images:
        shutil.copyfile(image_directory / image["file_name"], directory / image["file_name"])
    ids = {image["id"] for image in images}
    annotations = [item for item in content["annotations"] if item["image_id"] in ids]
    if with_labels:
        subset = content | {"images": images, "annotations": annotations}
        (directory / "annotations.json").write_text(json.dumps(subset))


def read_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def compute_ious(boxes, other_boxes):
    """Return (N, M) for boxes given as x, y, width and height."""
    ious = rle.iou(boxes, other_boxes, [0] * len(other_boxes))
    return np.reshape(ious, (len(boxes), len(other_boxes)))


def build_shapes(content, file_name):
    """Return the labels of one image as labelme's shapes."""
    names = {category["id"]: category["name"] for category in content["categories"]}
    (image_id,) = (image["id"] for image in content["images"] if image["file_name"] == file_name)
    return [
        {"label": names[item["category_id"]], "points": np.reshape(polygon, (-1, 2)).tolist()}
        | {"shape_type": "polygon", "group_id": item["id"]}
        for item in content["annotations"]
        if item["image_id"] == image_id
        for polygon in item["segmentation"]
    ]


def count_wrong_objects(actual_shapes, expected_shapes):
    """Count the objects of either list that the other lacks, with their class, at an IoU of 0.5."""
    labels, boxes = [], []
    for shapes in (actual_shapes, expected_shapes):
        objects = {}
        for index, shape in enumerate(shapes):
            key = shape["label"], -1 - index if shape["group_id"] is None else shape["group_id"]
            objects.setdefault(key, []).extend(shape["points"])
        labels.append([label for label, _ in objects])
        boxes.append([[*np.min(p, 0), *np.ptp(p, axis=0)] for p in objects.values()])
    matches = (compute_ious(*boxes) >= 0.5) & np.equal.outer(*(np.array(x, object) for x in labels))
    return int(sum(matches.shape) - 2 * min(matches.any(0).sum(), matches.any(1).sum()))


def measure_loop(work_dir, content):
    labeled, dataset = work_dir / "labeled", work_dir / "out/dataset"
    checkpoint = train_model(work_dir / "round1", labeled)
    shutil.rmtree(dataset.parent, ignore_errors=True)
    flags = "--out", dataset.parent, "--save-labels", "labelme"
    run_tool("predict", checkpoint, work_dir / "photos", *flags)
    ranking = [Path(row["file"]) for row in read_rows(dataset.with_name("uncertainty.csv"))]
    label_paths = [dataset / path.with_suffix(".json") for path in ranking]
    predicted = [json.loads(path.read_text()) for path in label_paths]
    expected = [build_shapes(content, path.name) for path in ranking]
    counts = [count_wrong_objects(a["shapes"], b) for a, b in zip(predicted, expected, strict=True)]
    correlation = -spearmanr(range(len(counts)), counts).statistic
    print(f"Wrong or missing objects by rank: {counts}. Rank correlation: {correlation:.2f}")
    for number, count in enumerate((0, CORRECTED_COUNT, len(ranking)), start=2):
        for index in range(count):
            corrected = predicted[index] | {"shapes": expected[index]}
            label_paths[index].write_text(json.dumps(corrected))
        (dataset / "model_labeled.txt").write_text("\n".join(map(str, ranking[count:])))
        train_model(work_dir / f"round{number}", labeled, dataset)


def plant_errors(content, random):
    """Return a copy of `content` with errors, and each error's type, file name and boxes."""
    content, errors = copy.deepcopy(content), []
    annotations, ids = content["annotations"], [item["id"] for item in content["categories"]]
    images = {image["id"]: image for image in content["images"]}
    selected = [annotations[index] for index in random.permutation(len(annotations))]
    for error_type, item in zip(ERROR_TYPES * ERRORS_PER_TYPE, selected, strict=False):
        image, box, offset = images[item["image_id"]], np.array(item["bbox"], float), np.zeros(2)
        limit = np.array([image["width"], image["height"]]) - box[2:]
        if error_type == "missing label":
            annotations.remove(item)
        elif error_type == "wrong class":
            item["category_id"] = int(random.choice([n for n in ids if n != item["category_id"]]))
        elif error_type == "misplaced box":
            offset[0] = box[2] / 2 * (1 if box[0] < limit[0] / 2 else -1)
        else:
            boxes = [other["bbox"] for other in annotations if other["image_id"] == image["id"]]
            while compute_ious([[*(box[:2] + offset), *box[2:]]], boxes).any():
                offset = random.uniform(0, limit) - box[:2]
            annotations.append(item := item | {"id": 1 + max(a["id"] for a in annotations)})
        item["bbox"] = [*(box[:2] + offset), *box[2:]]
        item["segmentation"] = [
            (np.reshape(polygon, (-1, 2)) + offset).ravel().tolist()
            for polygon in item["segmentation"]
        ]
        errors.append((error_type, image["file_name"], item["bbox"]))
    return content, errors


def measure_label_errors(work_dir, image_directory, content):
    content, errors = plant_errors(content, np.random.default_rng(0))
    write_subset(work_dir / "planted", image_directory, content, content["images"])
    checkpoint = train_model(work_dir / "with_errors", work_dir / "planted")
    flags = "--split", "train", "--work-dir", work_dir / "audit", "--out", work_dir / "audit.json"
    run_tool("test", checkpoint, "--data", work_dir / "planted", *flags)
    rows, ranks = read_rows(work_dir / "audit_report/label_errors.csv"), []
    for error_type, file_name, box in errors:
        for rank, row in enumerate(rows, start=1):
            left, top, right, bottom = (float(row[k]) for k in ("left", "top", "right", "bottom"))
            iou = compute_ious([[left, top, right - left, bottom - top]], [box])[0, 0]
            if Path(row["file"]).name == file_name and iou >= 0.5:
                ranks.append((rank, error_type, row["problem"] == error_type))
                break
    print(f"{len(errors)} errors are planted among {len(content['annotations'])} labels.")
    for count in (len(errors), len(rows)):
        found = Counter(error_type for rank, error_type, _ in ranks if rank <= count)
        named_count = sum(is_named for rank, _, is_named in ranks if rank <= count)
        print(f"First {count} rows: {found.total()} found, {named_count} named, {dict(found)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work_dir", type=Path)
    args = parser.parse_args()
    train, val = (
        json.loads((args.data / f"annotations/instances_{split}2017.json").read_text())
        for split in ("train", "val")
    )
    images, source = sorted(train["images"], key=lambda x: x["file_name"]), args.data / "train2017"
    write_subset(args.work_dir / "val", args.data / "val2017", val, val["images"])
    write_subset(args.work_dir / "labeled", source, train, images[:LABELED_COUNT])
    write_subset(args.work_dir / "photos", source, train, images[LABELED_COUNT:], with_labels=False)
    measure_loop(args.work_dir, train)
    measure_label_errors(args.work_dir, source, train)


if __name__ == "__main__":
    main()
