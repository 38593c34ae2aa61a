"""Split assignment, the hold-out, and the flags that choose what is scored."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from swin_dense import InputError, evaluate, train
from swin_dense.datasets.reader import read_dataset
from swin_dense.datasets.synthetic import write_shapes_dataset
from tests.helpers import DETECTOR, SEGMENTER, read_log
from tests.helpers.datasets import (
    VOC_LABELS,
    count_images,
    write_file,
    write_pairs,
    write_yolo_boxes,
)

ONE_STEP = dict(max_iters=1, image_size=(64, 64), seed=0)


def write_voc_boxes(pattern, **counts):
    write_pairs(f"{pattern}.jpg", f"{pattern}.xml", VOC_LABELS, **counts)


def test_directory_with_split_word_is_not_a_split():
    write_voc_boxes("data/{split}/{n}", **{"site": 4, "load_test": 3, "test tubes": 3})
    assert count_images(read_dataset("data")) == {"train": 8, "val": 2}


def test_directories_that_resemble_splits_are_not_pooled():
    write_voc_boxes("data/{split}/{n}", train_data=4, val_data=2)
    with pytest.raises(InputError, match="train_data and val_data may be splits"):
        read_dataset("data")


def test_directory_beside_the_splits_is_not_trained_on():
    write_voc_boxes("data/{split}/{n}", train=4, val=2, val_night=3)
    dataset = read_dataset("data")
    assert count_images(dataset) == {"train": 4, "val": 2} and "val_night" in dataset.warnings[0]


@pytest.mark.parametrize(
    "pattern", ["ImageSets/{}.txt", "data/{}.txt", "{}_list.txt", "splits/{}.csv"]
)
def test_split_lists_apply_from_any_directory(pattern):
    write_pairs("set/JPEGImages/{n}.jpg", "set/Annotations/{n}.xml", VOC_LABELS, train=10)
    for split, entries in (("train", "0123"), ("val", "456"), ("test", "789")):
        write_file(Path("set", pattern.format(split)), "\n".join(entries))
    assert count_images(read_dataset("set")) == {"train": 4, "val": 3, "test": 3}
    write_file(Path("set", pattern.format("val")), "4\n55")
    with pytest.raises(InputError, match="lists 55, which does not exist"):
        read_dataset("set")


def test_split_lists_accept_image_and_mask_columns():
    mask = np.eye(48, 64, dtype=np.uint8)
    write_pairs("data/{split}/{n}.png", "data/{split}annot/{n}.png", mask, train=4, val=2)
    for split, count in (("train", 3), ("val", 2)):
        lines = (f"/SegNet/{split}/{n}.png /SegNet/{split}annot/{n}.png\n" for n in range(count))
        write_file(Path(f"data/{split}.txt"), "".join(lines))
    assert count_images(read_dataset("data")) == {"train": 3, "val": 2}


def test_hold_out_keeps_augmented_copies_together():
    write_voc_boxes("data/train/{split}_jpg.rf.{n:032x}", **{f"img{n}": 3 for n in range(10)})
    samples = read_dataset("data").splits["val"]
    assert list(Counter(s.image.split(".rf.")[0] for s in samples).values()) == [3, 3]


def test_split_directories_as_roots_keep_their_splits():
    patterns = "data/{split}/images/{n}.jpg", "data/{split}/labels/{n}.txt"
    write_pairs(*patterns, "0 .5 .5 .2 .2", train=10, valid=5)
    write_file(Path("data/data.yaml"), "train: ../train/images\nval: ../valid/images\nnames: [a]")
    assert count_images(read_dataset(["data/train", "data/valid"])) == {"train": 10, "val": 5}


def test_val_root_is_validated_whole_and_never_trained_on():
    write_voc_boxes("data/{split}/{n}", north=6, south=4)
    assert count_images(read_dataset("data", val_root="data/south")) == {"train": 6, "val": 4}
    write_yolo_boxes("other")
    dataset = read_dataset("data", val_root="other")
    assert count_images(dataset) == {"train": 10, "val": 9}
    assert read_dataset(dataset.source).splits == dataset.splits


def test_train_rejects_dataset_without_labels(own_shapes):
    shutil.rmtree(own_shapes / "masks")
    for path in own_shapes.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"annotations": []}))
    with pytest.raises(InputError, match="training split has no labels"):
        train(DETECTOR, data=own_shapes, **ONE_STEP)


def test_val_data_and_split_all_choose_the_scored_images():
    for name, count, seed in (("data", 5, 0), ("held", 3, 1), ("unseen", 10, 2)):
        write_shapes_dataset(Path(name), train=count, val=0, size=64, seed=seed)
        Path(name, "instances_val.json").unlink()
    run = train(SEGMENTER, data="data", val_data="held", work_dir="run", **ONE_STEP)
    assert "5 train, 3 val" in read_log("run") and not Path("run/held_out.txt").exists()
    train(SEGMENTER, work_dir="run", resume=True, max_iters=2)
    assert read_log("run").count("5 train, 3 val") == 2

    def count_scored(**options):
        shutil.rmtree("drawn", ignore_errors=True)
        evaluate(run.best, show_dir="drawn", **options)
        return len(list(Path("drawn").glob("*.jpg")))

    assert count_scored(config=f"run/{SEGMENTER.name}") == 3
    assert count_scored(data="unseen") == 10
    assert count_scored(data=["data", "held", "unseen"], split="all") == 13
