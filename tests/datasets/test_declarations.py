"""Declarations, format selection and label values."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from swin_dense import InputError, check_data
from swin_dense.datasets.reader import read_dataset
from tests.helpers import edit_json
from tests.helpers.datasets import (
    DATA_YAML,
    LABELME_CONTENT,
    VOC_LABELS,
    YOLO_LABELS,
    count_images,
    edit_masks,
    write_file,
    write_image,
    write_pairs,
    write_yolo_boxes,
)

NAMES = "names: [nut, bolt]\n"


def count_train_labels(dataset):
    return dataset.count_split("train")[dataset.unit]


def make_mask(value):
    mask = np.zeros((48, 64), np.uint8)
    mask[:10, :10] = value
    return mask


def test_select_format_requires_flag_for_two_real_formats():
    write_yolo_boxes("data")
    for index in range(4):
        write_file(Path(f"data/images/train/{index}.xml"), VOC_LABELS)
    with pytest.raises(InputError, match=r"0\.xml.*--format voc or --format yolo"):
        check_data("data")
    report = check_data("data", format="yolo")
    assert report["splits"]["train"]["instances"] == {"nut": 6, "bolt": 6}
    assert "0.xml" in str(report["warnings"])
    with pytest.raises(InputError, match="Did you mean 'yolo'"):
        check_data("data", format="yollo")


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ("train: [images/train, ../extra/images/train]\nval: images/val", {"train": 10, "val": 3}),
        ("train: images/train\nval: ../extra/images/val", {"train": 6, "val": 5}),
        ("path: ../extra\ntrain: images/train\nval: images/val", {"train": 4, "val": 5}),
        ("path: ../datasets/x\ntrain: images/train\nval: images/val", {"train": 6, "val": 3}),
        ("train: D:\\x\\images\\train\nval: D:\\x\\images\\val", {"train": 6, "val": 3}),
        ("train: Images/Train\nval: ./images/val/", {"train": 6, "val": 3}),
        ("train: images/val\nval: images/train", {"train": 3, "val": 6}),
        ("train: images/train\nval: images/train", {"train": 5, "val": 1}),
    ],
)
def test_data_yaml_paths_define_splits(splits, expected):
    write_yolo_boxes("data", config=f"{splits}\n{NAMES}")
    write_yolo_boxes("extra", train=4, val=5)
    dataset = read_dataset("data")
    assert count_images(dataset) == expected
    assert all(len(sample.instances) == 2 for sample in dataset.samples)


@pytest.mark.parametrize("path", ["../missing/images/val", "/missing/images/val", "images/dev"])
def test_data_yaml_missing_path_is_not_replaced_by_local_directory(path):
    write_yolo_boxes("data", config=f"train: images/train\nval: {path}\n{NAMES}")
    with pytest.raises(InputError, match=r"data\.yaml.*does not exist"):
        read_dataset("data")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("classes.txt", "bolt\nnut"),
        ("old.yaml", DATA_YAML.replace("nut", "screw")),
        ("old.yaml", DATA_YAML.replace("val: images/val", "val: images/train")),
        ("val.txt", "images/train/0.jpg"),
    ],
)
def test_conflicting_declarations_are_both_named(name, content):
    write_yolo_boxes("data")
    write_file(Path("data", name), content)
    with pytest.raises(InputError) as error:
        read_dataset("data")
    assert name in str(error.value) and "data.yaml" in str(error.value)


def test_obj_data_defines_classes_and_splits():
    write_pairs("data/obj/{split}{n}.jpg", "data/obj/{split}{n}.txt", YOLO_LABELS, a=3, b=2)
    write_file(Path("data/mine.names"), "nut\nbolt")
    write_file(Path("data/one.txt"), "".join(f"data/obj/a{n}.jpg\n" for n in range(3)))
    write_file(Path("data/test.txt"), "".join(f"data/obj/b{n}.jpg\n" for n in range(2)))
    config = "classes = 2\ntrain = data/one.txt\nvalid = data/test.txt\nnames = data/mine.names"
    write_file(Path("data/obj.data"), config)
    dataset = read_dataset("data")
    assert (dataset.classes, count_images(dataset)) == (["nut", "bolt"], {"train": 3, "val": 2})
    assert not dataset.warnings


def test_yolo_accepts_class_count_without_names():
    write_yolo_boxes("data", config=DATA_YAML.replace(NAMES, "nc: 2"))
    assert count_train_labels(read_dataset("data")) == {"class_0": 6, "class_1": 6}


def test_yolo_accepts_track_ids():
    write_yolo_boxes("data", "0 .3 .3 .2 .2 0\n1 .7 .7 .2 .2 7\n")
    assert count_train_labels(read_dataset("data")) == {"nut": 6, "bolt": 6}


@pytest.mark.parametrize("header", ["class", "# my classes", "__ignore__\n_background_"])
def test_yolo_rejects_class_list_with_header(header):
    write_yolo_boxes("data", config=None)
    write_file(Path("data/classes.txt"), f"{header}\nnut\nbolt")
    with pytest.raises(InputError, match=r"classes\.txt: the first line"):
        read_dataset("data")
    write_file(Path("data/classes.txt"), "0: nut\n1: bolt")
    assert count_train_labels(read_dataset("data")) == {"nut": 6, "bolt": 6}


def test_yolo_pairs_parallel_directories_and_skips_orphans():
    config = f"train: [images/train_day, images/train_night]\nval: images/val\n{NAMES}"
    write_yolo_boxes("data", config=config, train_day=3, train_night=3, val=3)
    write_file(Path("data/labels/val/orphan.txt"), YOLO_LABELS)
    dataset = read_dataset("data")
    assert count_train_labels(dataset) == {"nut": 6, "bolt": 6}
    assert dataset.warnings == [
        "Not used: 1 label files have no image of their own: labels/val/orphan.txt."
    ]
    shutil.move("data/labels/train_day", "data/labels/train-day")
    with pytest.raises(InputError, match="train-day"):
        read_dataset("data")


def test_yolo_accepts_negative_only_split_and_directory():
    write_yolo_boxes("data")
    write_yolo_boxes("data", "", f"{DATA_YAML}test: images/test", test=2)
    write_yolo_boxes("negatives", "")
    assert count_images(read_dataset("data")) == {"train": 6, "val": 3, "test": 2}
    merged = read_dataset(["data", "negatives"])
    assert count_images(merged)["train"] == 12 and count_train_labels(merged)["nut"] == 6


@pytest.mark.parametrize("name", ["coco", "yolo", "tracker", "labelme"])
def test_scored_predictions_are_rejected(name, own_shapes):
    if name == "coco":
        edit_json(
            own_shapes / "instances_train.json", lambda c: c["annotations"][0].update(score=0.4)
        )
    elif name in ("yolo", "tracker"):
        write_yolo_boxes(name, "0 .3 .3 .2 .2 0.4" + " 1" * (name == "tracker"))
    else:
        content = {"shapes": [LABELME_CONTENT["shapes"][0] | {"score": 0.4}]}
        write_pairs("labelme/{n}.jpg", "labelme/{n}.json", json.dumps(content), train=3)
    with pytest.raises(InputError, match=r"score 0\.4, so it contains predictions"):
        read_dataset(own_shapes if name == "coco" else name)


def test_labelme_reads_embedded_images():
    for split, index in [("train", 0), ("train", 1), ("val", 2)]:
        write_image(source := Path(f"{index}.png"))
        image_data = base64.b64encode(source.read_bytes()).decode()
        content = LABELME_CONTENT | {"imagePath": source.name, "imageData": image_data}
        write_file(Path(f"data/{split}/{index}.json"), json.dumps(content))
    dataset = read_dataset("data")
    assert count_images(dataset) == {"train": 2, "val": 1}
    assert Path(dataset.splits["val"][0].image).read_bytes() == source.read_bytes()


@pytest.mark.parametrize(("name", "orientation"), [("labelme", 3), ("yolo", 6)])
def test_exif_orientation_follows_the_format(name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    write_yolo_boxes("yolo")
    patterns = "labelme/images/{split}/{n}.jpg", "labelme/images/{split}/{n}.json"
    write_pairs(*patterns, json.dumps(LABELME_CONTENT), train=2, val=1)
    write_image(f"{name}/images/train/0.jpg", exif=exif)
    dataset = read_dataset(name)
    assert dataset.samples[0].width == (48 if orientation == 6 else 64)
    assert "0.jpg: EXIF" in str(dataset.warnings)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train/_classes.csv", "Pixel Value, Class\n0, background\n1, crack"),
        ("_classes.csv", "Pixel Value\tClass\tNote\n0\tbackground\tok\n1\tcrack\tok"),
        ("classes.txt", "background\ncrack"),
        ("labelmap.txt", "background:0,0,0::\ncrack:128,0,0::"),
        ("data.yaml", "names: [crack]"),
    ],
)
def test_binary_masks_map_255_to_second_class(name, content):
    write_pairs("data/{split}/{n}.jpg", "data/{split}/{n}_mask.png", make_mask(255), train=3, val=1)
    write_file(Path("data", name), content)
    write_file(Path("data/train/orphan_mask.png"), make_mask(255))
    dataset = read_dataset("data")
    assert count_train_labels(dataset)["crack"] == 300 and "orphan_mask" in str(dataset.warnings)


def test_binary_masks_reject_mixed_foreground_values(own_shapes):
    (own_shapes / "classes.txt").write_text("background\ncrack")
    edit_masks(own_shapes, lambda mask: mask > 0)
    write_file(own_shapes / "masks/val/0000.png", np.eye(64, dtype=np.uint8) * 255)
    with pytest.raises(InputError, match="255 may be the second class"):
        read_dataset(own_shapes, "segmentation")


@pytest.mark.parametrize("has_names", [False, True])
@pytest.mark.parametrize(("dtype", "value"), [("i2", -100), ("i8", -1), ("u2", 65535)])
def test_masks_ignore_negative_values(own_shapes, dtype, value, has_names):
    if not has_names:
        (own_shapes / "classes.txt").unlink()
    for path in list(own_shapes.glob("masks/*/*.png")):
        mask = np.array(Image.open(path), dtype)
        mask[:3] = value
        tifffile.imwrite(path.with_suffix(".tif"), mask, compression="zstd")
        path.unlink()
    dataset = read_dataset(own_shapes, "segmentation")
    assert len(dataset.classes) == 4
    assert dataset.count_split("train")["ignored_pixels"] == 4 * 3 * 64
