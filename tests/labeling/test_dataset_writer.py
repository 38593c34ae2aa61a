"""`predict --save-labels`."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from pycocotools import mask as rle

from swin_dense import InputError
from swin_dense.datasets.index import LabelEncoding
from swin_dense.datasets.reader import read_dataset
from swin_dense.datasets.transforms.loading import LabelReader
from swin_dense.datasets.validation.instances import encode_rle
from tests.helpers import HIGH_LR_FLAGS, ROOT, SEGMENTER, mark_slow, read_log
from tests.helpers.labeling import create_detection, create_prediction, generate_mask, save_labels

OBJECT_FORMATS = ["coco", "yolo", "labelme"]
CLASS_LISTS = [["no", "wäsher: 10 mm", "=1+1"], ["1 euro", "2 euro"], ["label", "b", "c"], ["7"]]
# Each name resembles a split, a mask, a declaration or another name.
IMAGE_NAMES = [
    *("val/a.png", "train/a.png", "val__a.png", "masks/b.png", "b.png", "b_mask.png"),
    *("train.png", "classes.png", "#1, new.v2.png", "Ü" * 120 + ".png"),
]


def read_ranking(directory):
    with Path(directory, "uncertainty.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_samples_by_source(root, task):
    dataset = read_dataset(root, task)
    assert (list(dataset.splits), dataset.group_skipped_files()) == (["train"], {})
    samples = {sample.image: sample for sample in dataset.samples}
    rows = read_ranking(root.parent)
    assert len(rows) == len(samples)
    return dataset, {row["source"]: samples[str(dataset.root / row["file"])] for row in rows}


def read_label_map(dataset, sample):
    encoding = LabelEncoding(dataset.value_to_class, dataset.by_color)
    return LabelReader(dataset.classes, encoding).read(sample)


@pytest.mark.parametrize("format_name", OBJECT_FORMATS)
@pytest.mark.parametrize("seed", [0, 1, *map(mark_slow, range(2, 16))])
def test_saved_objects_read_back_unchanged(format_name, seed):
    random, classes, has_masks = np.random.default_rng(seed), CLASS_LISTS[seed // 2 % 4], seed % 2
    predictions = []
    for index, name in enumerate(IMAGE_NAMES):
        size, objects = tuple(random.integers(20, 70, 2).tolist()), []
        for score in sorted(random.uniform(0.2, 1, index % 5), reverse=True):
            corner = random.uniform(0, np.array(size[::-1]) / 2)
            box = *corner, *(corner + random.uniform(2, 10, 2))
            pixels = generate_mask(random, size) if has_masks else None
            label = int(random.integers(len(classes)))
            objects.append(create_detection(classes, label, score, pixels, box))
        predictions.append(create_prediction(random, name, classes, size, objects=objects))
    dataset, samples = read_samples_by_source(save_labels(predictions, format_name)[0], "detection")
    assert (dataset.classes, dataset.has_masks) == (classes, has_masks)
    for prediction in predictions:
        sample = samples[prediction.path]
        assert Path(sample.image).read_bytes() == Path(prediction.path).read_bytes()
        expected_objects = [item for item in prediction.objects if item.score >= 0.5]
        for actual, expected in zip(sample.instances, expected_objects, strict=True):
            assert actual.name == expected.name
            if has_masks:
                mask = encode_rle(actual.mask, sample.height, sample.width)
                assert rle.iou([mask], [expected.mask.rle()], [0])[0, 0] >= 0.97
                assert actual.box == pytest.approx(rle.toBbox(expected.mask.rle()), abs=4)
            else:
                x, y, width, height = actual.box
                assert (x, y, x + width, y + height) == pytest.approx(expected.box, abs=0.016)


@pytest.mark.parametrize("format_name", ["masks", *OBJECT_FORMATS])
@pytest.mark.parametrize("seed", [0, *map(mark_slow, range(1, 8))])
def test_saved_label_maps_read_back_unchanged(format_name, seed):
    random, classes = np.random.default_rng(seed), ["background", *CLASS_LISTS[seed % 4]]
    predictions = []
    for name in IMAGE_NAMES:
        labels = np.zeros(random.integers(12, 40, 2), np.uint8)
        for label in random.integers(len(classes), size=2):
            labels[generate_mask(random, labels.shape)] = label
        predictions.append(create_prediction(random, name, classes, labels.shape, labels=labels))
    root, _ = save_labels(predictions, format_name)
    dataset, samples = read_samples_by_source(root, "segmentation")
    assert dataset.classes == classes
    for prediction in predictions:
        is_equal = read_label_map(dataset, samples[prediction.path]) == prediction.labels
        assert is_equal.mean() >= (1 if format_name == "masks" else 0.97)


def test_no_data_pixels_are_ignored_in_masks_without_foreground():
    labels = np.zeros((8, 8), np.uint8)
    prediction = create_prediction(np.random.default_rng(0), "a.tif", ["land", "water"], (8, 8))
    pixels = prediction.image.copy()
    pixels[:2] = 0
    tifffile.imwrite(prediction.path, pixels, extratags=[(42113, "s", 0, "0", True)])
    dataset = read_dataset(save_labels([replace(prediction, labels=labels)], "masks")[0])
    assert dataset.samples[0].counts == {"land": 48}


@pytest.mark.parametrize("orientation", [3, 6])
def test_exif_rotated_image_is_saved_as_displayed(orientation):
    objects = [create_detection(["a"], 0, 0.9, box=(1, 2, 9, 12))]
    prediction = create_prediction(np.random.default_rng(0), "a.png", ["a"], objects=objects)
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(prediction.image).save(prediction.path, exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(prediction.path)))
    root, _ = save_labels([replace(prediction, image=expected)], "coco")
    with Image.open(read_dataset(root).samples[0].image) as actual:
        assert not actual.getexif() and np.array_equal(actual, expected)


def test_ranking_puts_scores_near_the_threshold_first():
    random, scores = np.random.default_rng(0), {"sure": [0.99, 0.02], "near": [0.45], "low": [0.2]}
    predictions = [
        create_prediction(
            random,
            f"{name}.png",
            ["a"],
            objects=[create_detection(["a"], 0, score, box=(0, 0, 9, 9)) for score in values],
        )
        for name, values in scores.items()
    ]
    root, _ = save_labels(predictions, "yolo")
    rows = [(row["file"], row["uncertainty"], row["objects"]) for row in read_ranking("out")]
    assert rows == [
        ("images/near.png", "0.45", "0"),
        ("images/low.png", "0.2", "0"),
        ("images/sure.png", "0.03", "1"),
    ]
    assert (root / "model_labeled.txt").read_text().split()[-3:] == [row[0] for row in rows]


def test_object_with_empty_mask_is_reported():
    pixels = np.zeros((40, 56), bool)
    objects = [create_detection(["a"], 0, 0.9, mask) for mask in (pixels, ~pixels)]
    prediction = create_prediction(np.random.default_rng(0), "a.png", ["a"], objects=objects)
    root, messages = save_labels([prediction], "yolo")
    assert "1 objects with an empty mask" in messages[0] and "a.png" in messages[0]
    assert [item.box for item in read_dataset(root).samples[0].instances] == [(0, 0, 56, 40)]


@pytest.mark.parametrize(
    "format_name, classes, is_segmenter, message",
    [
        ("masks", ["a"], False, "cannot store a detector's objects"),
        ("labelme", ["sky", "road"], True, "no class named 'background'"),
        ("yolo", ["a\nb"], False, "line break"),
    ],
)
def test_format_that_cannot_store_the_labels_is_rejected(
    format_name, classes, is_segmenter, message
):
    labels = np.zeros((40, 56), np.uint8) if is_segmenter else None
    prediction = create_prediction(np.random.default_rng(0), "a.png", classes, labels=labels)
    with pytest.raises(InputError, match=message):
        save_labels([prediction], format_name)


def test_failed_run_leaves_no_dataset():
    predictions = [create_prediction(np.random.default_rng(0), f"{n}.png", ["a"]) for n in "ab"]
    Path(predictions[1].path).unlink()
    with pytest.raises(OSError):
        save_labels(predictions, "labelme")
    assert list(Path("out").iterdir()) == []


def test_predict_saves_detections_and_never_replaces_the_dataset(cli, shapes):
    shutil.copytree(next(shapes.rglob("*.[jp][pn]g")).parent, "photos")
    Path("photos/damaged.jpg").write_text("text")
    checkpoint = ROOT / "tests/fixtures/mask_rcnn_format_1.pth"
    arguments = "predict", checkpoint, "photos", "--out", "out", "--save-labels", "coco"
    assert "damaged.jpg" in cli(*arguments, "--min-score", 0.1, status=2)
    annotations = json.loads(Path("out/predictions.json").read_text())["annotations"]
    expected_count = sum(item["score"] >= 0.1 and item["area"] > 0 for item in annotations)
    samples = read_dataset("out/dataset").samples
    assert len(samples) == len(list(Path("photos").iterdir())) - 1
    assert 0 < expected_count == sum(len(sample.instances) for sample in samples)
    assert "may contain corrected labels" in cli(*arguments, "--overwrite", status=2)


@pytest.mark.parametrize("flags", [(), mark_slow(("--tile", 64))])
def test_predict_saves_label_maps_with_their_uncertainty(cli, flags):
    for name in ("a.png", "b.png"):
        create_prediction(np.random.default_rng(ord(name[0])), name, [], (90, 130))
    checkpoint = ROOT / "tests/fixtures/upernet_format_1.pth"
    cli("predict", checkpoint, "photos", "--out", "out", "--save-labels", "masks", *flags)
    first, second = (float(row["uncertainty"]) for row in read_ranking("out"))
    assert 1 > first >= second > 0
    actual, expected = (f"out/{name}/a.png" for name in ("dataset/SegmentationClass", "labels"))
    assert np.array_equal(Image.open(actual), Image.open(expected))


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["masks", "labelme"])
def test_segmenter_trains_on_its_own_labels(cli, command, own_shapes, format_name):
    for index in range(3):
        create_prediction(np.random.default_rng(index), f"{index}.png", [], (64, 64))
    cli(*command(SEGMENTER, "--max-iters", 10, *HIGH_LR_FLAGS, data=own_shapes))
    cli("predict", "run/best.pth", "photos", "--out", "out", "--save-labels", format_name)
    flags = "--data", "out/dataset", "--max-iters", 4
    cli(*command(SEGMENTER, *flags, data=own_shapes, work_dir="second"))
    assert "7 train, 2 val" in read_log("second")
    error = cli("test", "second/best.pth", "--data", "out/dataset", status=2)
    assert "model-labeled images cannot be scored" in error
    cli("test", "second/best.pth", "--data", own_shapes, "--split", "train", "--out", "train.json")
    assert "wrong class" in Path("train_report/label_errors.csv").read_text("utf-8")
