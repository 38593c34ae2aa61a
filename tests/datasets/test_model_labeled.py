"""Model-labeled images are trained on, and never scored."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from swin_dense import InputError
from swin_dense.datasets.reader import read_dataset
from tests.helpers.datasets import write_file
from tests.helpers.labeling import create_detection, create_prediction, save_labels

CLASSES = ["a", "b"]


def generate_predictions(count, prefix="new", seed=0):
    random, objects = (
        np.random.default_rng(seed),
        [create_detection(CLASSES, 1, 1, box=(0, 0, 9, 9))],
    )
    names = (f"{prefix}{index}.png" for index in range(count))
    return [create_prediction(random, name, CLASSES, objects=objects) for name in names]


def get_split_names(dataset):
    return {key: {Path(s.image).stem for s in value} for key, value in dataset.splits.items()}


@pytest.fixture
def labeled():
    root, _ = save_labels(generate_predictions(5, "old", seed=1), "coco", "labeled")
    (root / "model_labeled.txt").unlink()
    return root


@pytest.mark.parametrize("format_name", ["coco", "yolo", "labelme"])
def test_joined_model_labeled_images_are_only_in_train(labeled, format_name):
    # The model also labels the images that have labels, among them the validation image.
    predictions = [*generate_predictions(6), *generate_predictions(5, "copy", seed=1)]
    root, _ = save_labels(predictions, format_name)
    expected = get_split_names(read_dataset(labeled))
    expected["train"] |= {f"new{index}" for index in range(6)}
    assert get_split_names(read_dataset([root, labeled])) == expected
    joined = read_dataset([labeled, root])
    assert (get_split_names(joined), joined.category_ids) == (expected, [1, 2])
    for split in ("val", "all"):
        scored = read_dataset([labeled, root], scored_split=split)
        assert get_split_names(scored) == {split: {f"old{index}" for index in range(5)}}


def test_deleting_lines_or_the_list_makes_images_ordinary():
    root, _ = save_labels(generate_predictions(10), "labelme")
    path = root / "model_labeled.txt"
    assert (
        list(read_dataset(root).splits) == list(read_dataset(root / "images").splits) == ["train"]
    )
    assert any("Nothing is validated" in text for text in read_dataset(root).warnings)
    # As Notepad saves it.
    path.write_text("".join(f"images\\new{n}.png \r\n" for n in range(2, 10)), "utf-8-sig")
    assert get_split_names(read_dataset(root, scored_split="all")) == {"all": {"new0", "new1"}}
    splits = get_split_names(read_dataset(root))
    assert splits["val"] < {"new0", "new1"} and len(splits["train"]) == 9
    path.unlink()
    assert len(read_dataset(root).splits["val"]) == 2


def test_model_labeled_images_are_rejected_as_validation_data(labeled):
    root, _ = save_labels(generate_predictions(3), "yolo")
    with pytest.raises(InputError, match="only model-labeled images"):
        read_dataset(labeled, val_root=root)
    shutil.copytree(root.rename("val"), "declared/predicted")
    write_file(Path("declared/data.yaml"), "train: predicted/images\nnames: [a, b]\n")
    assert all(sample.is_model_labeled for sample in read_dataset("declared").samples)
    assert "val" not in read_dataset([labeled.rename("train"), "val"]).splits


def test_scored_train_split_has_every_image_that_was_trained_on(labeled):
    def get_all_fingerprints(dataset):
        return {sample.fingerprint for sample in dataset.samples}

    dataset = read_dataset(labeled, get_trained=get_all_fingerprints, scored_split="train")
    assert (len(dataset.splits["train"]), dataset.warnings) == (5, [])


def test_renamed_model_labeled_image_is_rejected():
    root, _ = save_labels(generate_predictions(3), "labelme")
    for suffix in (".png", ".json"):
        (root / f"images/new0{suffix}").unlink()
    assert len(read_dataset(root).splits["train"]) == 2
    for suffix in (".png", ".json"):
        (root / f"images/new1{suffix}").rename(root / f"images/renamed{suffix}")
    with pytest.raises(InputError, match=r"new1\.png, which the dataset lacks"):
        read_dataset(root)


def test_model_labeled_masks_join_unnamed_masks_and_keep_their_values():
    random, labels = np.random.default_rng(0), np.eye(40, 56, dtype=np.uint8)
    for name in "ab":
        write_file(
            Path(f"labeled/images/{name}.png"), random.integers(99, size=(40, 56), dtype="u1")
        )
        write_file(Path(f"labeled/masks/{name}.png"), 255 * labels)
    prediction = create_prediction(random, "new.png", read_dataset("labeled").classes)
    root, _ = save_labels([replace(prediction, labels=labels)], "masks")
    assert np.array_equal(Image.open(root / "SegmentationClass/new.png"), labels)
    joined = read_dataset(["labeled", root])
    assert joined.value_to_class == {0: "0", 255: "255"}
    assert joined.count_split("train")["pixels"] == {"0": 2 * 2200, "255": 2 * 40}


def test_listed_path_does_not_mark_same_name_in_other_directory(own_shapes):
    write_file(own_shapes / "model_labeled.txt", "images/train/0000.png\n")
    dataset = read_dataset(own_shapes)
    marked = [Path(sample.image) for sample in dataset.samples if sample.is_model_labeled]
    assert marked == [own_shapes / "images/train/0000.png"]
    assert "0000" in get_split_names(dataset)["val"]
