"""Training on large images."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from pycocotools import mask as rle

import swin_dense
from swin_dense.datasets import image_io
from swin_dense.datasets.index import LabelEncoding
from swin_dense.datasets.reader import read_dataset
from swin_dense.datasets.synthetic import write_shapes_dataset
from swin_dense.datasets.transforms import crops
from swin_dense.datasets.transforms.loading import LabelReader
from swin_dense.datasets.validation.instances import encode_rle
from tests.helpers import (
    DETECTOR,
    HIGH_LR_OPTIONS,
    SEGMENTER,
    assert_same_weights,
    edit_json,
    read_log,
)

SETTINGS = {"crop_size": 64, "cache_dir": "store", "image_format": {}}


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(crops, "_DISK_RESERVE", 0)
    write_shapes_dataset(Path("large"), train=2, val=1, size=160)
    return Path("large")


@pytest.mark.parametrize("as_rle", [False, True])
def test_load_object_crop_matches_full_image_objects(as_rle, large, monkeypatch):
    data, decoded = read_dataset(large), []
    sample, whole = data.samples[0], data.image_format.read(data.samples[0].image)
    masks = {instance.id: encode_rle(instance.mask, 160, 160) for instance in sample.instances}
    for instance in sample.instances if as_rle else ():
        instance.mask = masks[instance.id] | {"counts": masks[instance.id]["counts"].decode()}
    decode = image_io.decode_image
    monkeypatch.setattr(image_io, "decode_image", lambda path: decoded.append(path) or decode(path))
    load, windows = crops.LoadObjectCrop(lambda instance: instance, True, [sample], SETTINGS), []
    sample_window = load.sample_window
    monkeypatch.setattr(
        load, "sample_window", lambda *given: windows.append(sample_window(*given)) or windows[-1]
    )
    np.random.seed(0)
    for _ in range(40):
        crop = load({"sample": 0})
        assert np.array_equal(crop["img"], whole[windows[-1]]) and crop["img"].shape[:2] == (64, 64)
        actual = {instance.id: instance for instance in crop["instances"]}
        for key, mask in masks.items():
            expected = rle.decode(mask)[windows[-1]]
            got = rle.decode(actual[key].mask) if key in actual else 0
            assert (got != expected).sum() <= (2 if as_rle else 20)
            if key in actual and expected.any():
                assert np.allclose(actual[key].box, rle.toBbox(actual[key].mask), atol=3)
    assert len(decoded) == 1


def test_load_label_crop_oversamples_rare_class(large):
    labels = np.zeros((160, 160), np.uint8)
    labels[3, 150] = 2
    Image.fromarray(labels).save(large / "masks/train/0000.png")
    data = read_dataset(large, "segmentation")
    reader = LabelReader(data.classes, LabelEncoding(data.value_to_class))
    load = crops.LoadLabelCrop(reader, data.samples, SETTINGS)
    np.random.seed(0)
    assert 55 < sum(load({"sample": 0})["gt_seg_map"].any() for _ in range(100)) < 90


@pytest.mark.parametrize("config", [DETECTOR, SEGMENTER], ids=lambda path: path.stem)
def test_tile_option_carries_over_to_resume_test_and_predict(config, large):
    settings = dict(data=large, cfg_options=HIGH_LR_OPTIONS)
    run = swin_dense.train(config, tile=64, max_iters=30, seed=0, checkpoint_every=27, **settings)
    assert max(run.metrics.values()) > 0 and "of 14 images" in read_log(run.work_dir)
    assert not (run.work_dir / ".decoded").exists()
    assert Image.open(run.work_dir / "first_batch.jpg").size == (136, 68)
    assert swin_dense.evaluate(run.best, data=large) == run.metrics
    again = swin_dense.train(
        config, resume=run.work_dir / "iter_27.pth", work_dir="again", **settings
    )
    assert_same_weights(again.last, run.last)
    assert swin_dense.Predictor(run.best).prepare(large / "images/val/0000.png")[1]["inputs"].shape[
        1:
    ] == (160, 160)


@pytest.mark.parametrize(("config", "task"), [(DETECTOR, "detection"), (SEGMENTER, "segmentation")])
def test_train_rejects_resize_that_loses_labels(config, task, cli):
    write_shapes_dataset(Path("d"), train=2, val=1, size=64)
    assert not swin_dense.check_data("d", task=task)["warnings"][1:]
    for path in Path("d/images").rglob("*.png"):
        Image.open(path).resize((4000, 200)).save(path)
        mask = np.zeros((200, 4000), np.uint8)
        mask[20:24] = 1
        Image.fromarray(mask).save(str(path).replace("images", "masks"))
    for path in Path("d").glob("*.json"):
        edit_json(
            path, lambda coco: [image.update(width=4000, height=200) for image in coco["images"]]
        )
        edit_json(
            path,
            lambda coco: [
                a.update(bbox=[9, 9, 6, 6], segmentation=[]) for a in coco["annotations"]
            ],
        )
    assert "100% of the" in json.dumps(swin_dense.check_data("d", task=task)["warnings"])
    command = "train", config, "--data", "d", "--max-iters", 1
    assert "--tile" in cli(*command, status=2)
    assert "omit --image-size" in cli(*command, "--tile", 64, "--image-size", 64, 64, status=2)
    cli(*command, "--image-size", 64, 64)


def test_predict_preserves_geotiff_tags_and_no_data(command, cli):
    cli(*command(SEGMENTER, "--max-iters", 1))
    pixels = np.full((40, 50, 3), 9, np.uint8)
    pixels[:10], pixels[20, 20, 0] = 0, 0
    tags = {
        33550: (2.0, 2.0, 0.0),
        33922: (0, 0, 0, 5e5, 4e6, 0),
        34735: (1, 1, 0, 1, 3072, 0, 1, 32633),
    }
    extra = [(code, "H" if code == 34735 else "d", len(v), v, True) for code, v in tags.items()]
    tifffile.imwrite("scene.tif", pixels, extratags=[*extra, (42113, "s", 0, "0", True)])
    for more in ([], ["--overwrite"]):
        cli("predict", "run/best.pth", "scene.tif", "--out", "out", *more)
    with tifffile.TiffFile("out/labels/scene.tif") as file:
        actual, labels = file.pages.first.tags, file.asarray()
        assert {code: actual[code].value for code in tags} == tags and actual[42113].value == "255"
    assert (labels[:10] == 255).all() and labels[10:].max() < 4
    assert np.array_equal(labels, Image.open("out/labels/scene.png"))
