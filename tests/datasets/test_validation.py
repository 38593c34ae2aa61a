"""Datasets that are easy to misread are read correctly, or rejected with the cause."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from mmdet.structures.mask import BitmapMasks
from PIL import Image
from pycocotools import mask as rle

from swin_dense import InputError, check_data, evaluate, train
from swin_dense.datasets.image_io import ImageFormat
from swin_dense.datasets.reader import read_dataset
from swin_dense.datasets.transforms.lazy_masks import LazyMasks
from swin_dense.evaluation.detection import DetectionMetric
from tests.helpers import DETECTOR, SEGMENTER, edit_json
from tests.helpers.datasets import edit_masks

ONE_STEP = dict(max_iters=1, image_size=(64, 64), seed=0)


def edit_objects(root, change):
    for file in root.glob("*.json"):
        edit_json(file, lambda content: list(map(change, content["annotations"])))


def join_warnings(root, task=None):
    return " ".join(check_data(root, task=task)["warnings"])


def read_boxes(root):
    return [instance.box for sample in read_dataset(root).samples for instance in sample.instances]


def convert_to_corners(item):
    x, y, width, height = item["bbox"]
    item["bbox"] = [x, y, x + width, y + height]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (convert_to_corners, "do not match their polygons"),
        (lambda a: (convert_to_corners(a), a.update(segmentation=[])), "two corners"),
        (lambda a: a.update(segmentation=[[n / 64 for n in a["segmentation"][0]]]), "fractions"),
    ],
)
def test_check_data_rejects_other_box_conventions(own_shapes, change, message):
    edit_objects(own_shapes, change)
    with pytest.raises(InputError, match=f"instances_train.json.*{message}"):
        check_data(own_shapes)


@pytest.mark.parametrize("shape", [(-1, 2), (1, -1, 2), (-1,)])
def test_coco_accepts_point_lists_and_flat_polygons(own_shapes, shape):
    before = [instance.mask for instance in read_dataset(own_shapes).samples[0].instances]
    edit_objects(
        own_shapes, lambda a: a.update(segmentation=np.reshape(a["segmentation"], shape).tolist())
    )
    assert [instance.mask for instance in read_dataset(own_shapes).samples[0].instances] == before


def test_coco_encloses_rotated_box(own_shapes):
    rotated = dict(bbox=[10, 25, 40, 10], segmentation=[], attributes=dict(rotation=90))
    edit_objects(own_shapes, lambda item: item.update(rotated))
    assert set(read_boxes(own_shapes)) == {(25, 10, 10, 40)}


def test_ignore_flag_excludes_object_from_training_only(own_shapes):
    file = own_shapes / "instances_val.json"
    before = check_data(own_shapes)["splits"]["val"]["instances"]
    edit_json(file, lambda content: content["annotations"][0].update(ignore=1))
    after = check_data(own_shapes)["splits"]["val"]["instances"]
    assert sum(after.values()) == sum(before.values()) - 1
    assert evaluate_ground_truth(own_shapes, skipped=0)["bbox_mAP"] == 1
    assert evaluate_ground_truth(own_shapes, skipped=1)["bbox_mAP"] < 1


def evaluate_ground_truth(root, skipped=0, truth=None):
    truth = truth or json.loads((root / "instances_val.json").read_text())
    metric = DetectionMetric(root=str(root), metric=["bbox", "segm"])
    metric.dataset_meta = {"classes": ("disc", "square", "triangle")}
    results = []
    for image in truth["images"]:
        annotations = [a for a in truth["annotations"][skipped:] if a["image_id"] == image["id"]]
        boxes = (
            np.array([a["bbox"] for a in annotations]).reshape(-1, 2, 2).cumsum(1).reshape(-1, 4)
        )
        masks = [rle.merge(rle.frPyObjects(a["segmentation"], 64, 64)) for a in annotations]
        result = dict(img_id=image["id"], bboxes=boxes, scores=np.ones(len(annotations)))
        result["labels"] = np.array([a["category_id"] - 1 for a in annotations])
        results.append(
            ({}, result | {"masks": [m | {"counts": m["counts"].decode()} for m in masks]})
        )
    return metric.compute_metrics(results)


def test_mask_metric_excludes_objects_without_masks(own_shapes):
    truth = json.loads((file := own_shapes / "instances_val.json").read_text())
    edit_json(file, lambda c: [a.update(segmentation=[]) for a in c["annotations"][::2]])
    assert evaluate_ground_truth(own_shapes, truth=truth)["segm_mAP"] == 1


def test_detection_limits_scale_with_object_count(own_shapes):
    cells = [
        dict(
            id=n,
            image_id=0,
            category_id=1,
            bbox=[x, y, 3, 3],
            segmentation=[[x, y, x + 3, y, x + 3, y + 3, x, y + 3]],
        )
        for n, (x, y) in enumerate((4 * a, 4 * b) for a in range(15) for b in range(15))
    ]
    for file in own_shapes.glob("*.json"):
        edit_json(file, lambda content: content["annotations"].extend(cells))
    assert evaluate_ground_truth(own_shapes)["bbox_mAP"] == 1
    text = DETECTOR.read_text().replace(", rcnn=dict(max_per_img=10)", "")
    Path("own.py").write_text(text.replace("../..", str(DETECTOR.parents[2])))
    run = train("own.py", data=own_shapes, **ONE_STEP)
    saved = {}
    exec((run.work_dir / "own.py").read_text(), saved)
    limits = saved["model"]["test_cfg"]
    assert limits["rcnn"]["max_per_img"] >= 2 * 225 and limits["rpn"]["max_per_img"] == 20


def test_check_data_reports_unused_files(own_shapes):
    assert not check_data(own_shapes)["warnings"]
    (own_shapes / "instances_val.json").rename(own_shapes / "dev.json")
    (own_shapes / "notes.json").write_text("[]")
    edit_json(
        own_shapes / "instances_train.json", lambda c: c.update(annotations=c["annotations"][:1])
    )
    warnings = join_warnings(own_shapes)
    for part in (
        "dev.json",
        "notes.json",
        "2 images have no labels",
        "3 of 4 images have no objects",
    ):
        assert part in warnings


@pytest.mark.parametrize("directory", ["cam2", "/old/disk/cam2"])
def test_check_data_rejects_same_file_name_in_other_directory(own_shapes, directory):
    (own_shapes / "images/val").rename(own_shapes / "cam1")
    file = own_shapes / "instances_val.json"
    edit_json(
        file, lambda c: [i.update(file_name=f"{directory}/{i['file_name']}") for i in c["images"]]
    )
    shutil.rmtree(own_shapes / "images"), (own_shapes / "instances_train.json").unlink()
    with pytest.raises(InputError, match=r"cam2/0000\.png, which is missing"):
        check_data(own_shapes)


@pytest.mark.parametrize("task", ["detection", "segmentation"])
@pytest.mark.parametrize("orientation", [2, 3, 6])
def test_check_data_rejects_ambiguous_exif_orientation(own_shapes, task, orientation):
    exif, file = Image.Exif(), own_shapes / "images/train/0001.png"
    exif[274] = orientation
    Image.open(file).save(file, exif=exif)
    with pytest.raises(InputError, match=r"0001\.png: EXIF"):
        check_data(own_shapes, task=task)


def test_label_studio_boxes_follow_exif_orientation():
    exif, images = Image.Exif(), []
    exif[274] = 6
    Path("set/images").mkdir(parents=True)
    for n in range(3):
        Image.new("RGB", (64, 48), (90 * n, 0, 0)).save(f"set/images/{n}.jpg", exif=exif)
        images.append(dict(id=n, width=64, height=48, file_name=f"images/{n}.jpg"))
    boxes = [dict(id=n, image_id=n, category_id=0, bbox=[5, 40, 20, 20]) for n in range(3)]
    content = dict(images=images, annotations=boxes, categories=[dict(id=0, name="a")])
    (file := Path("set/result.json")).write_text(json.dumps(content))
    assert set(read_boxes("set")) == {(5, 40, 20, 20)}
    edit_objects(file.parent, lambda a: a.update(segmentation=[[5, 40, 25, 40, 25, 60]]))
    with pytest.raises(InputError, match="EXIF"):
        check_data("set")


@pytest.mark.parametrize("entry", ["{}", "./JPEGImages/{}.png", "C:\\old\\{}.PNG"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_split_lists_assign_splits(own_shapes, entry, encoding):
    shutil.copytree(own_shapes / "images/train", "voc/JPEGImages")
    shutil.copytree(own_shapes / "masks/train", "voc/SegmentationClass")
    (lists := Path("voc/ImageSets/Segmentation")).mkdir(parents=True)
    for name, stems in (("train", ["0000", "0002"]), ("val", ["0001"])):
        (lists / f"{name}.txt").write_text("\r\n".join(map(entry.format, stems)), encoding)
    data = read_dataset("voc")
    assert [[Path(s.image).stem for s in part] for part in data.splits.values()] == [
        ["0000", "0002"],
        ["0001"],
    ]
    assert "1 of 4 files are in no split's list" in " ".join(data.warnings)


@pytest.mark.parametrize("levels", [[0, 128, 255, 255], [0, 255, 254, 255], [0, 255, 1, 255]])
def test_masks_reject_255_among_gray_levels(own_shapes, levels):
    (own_shapes / "classes.txt").unlink()
    edit_masks(own_shapes, np.array(levels).take)
    with pytest.raises(InputError, match="may be a class"):
        check_data(own_shapes, task="segmentation")
    lines = (f"level {n}:{n},{n},{n}::" for n in sorted(set(levels)))
    (own_shapes / "labelmap.txt").write_text("\n".join(lines))
    counts = check_data(own_shapes, task="segmentation")["splits"]["train"]
    assert counts["pixels"]["level 255"] > 0 == counts["ignored_pixels"]


@pytest.mark.parametrize(
    ("first", "message"),
    [("class\nbackground\n", "header"), ("# mine\nbackground\n", "header"), ("", "background")],
)
def test_masks_reject_shifted_class_list(own_shapes, first, message):
    before = check_data(own_shapes, task="segmentation")
    (own_shapes / "classes.txt").write_text(f"{first}disc\nsquare\ntriangle\n")
    with pytest.raises(InputError, match=message):
        check_data(own_shapes, task="segmentation")
    (own_shapes / "classes.txt").write_text("__ignore__\nbackground\ndisc\nsquare\ntriangle\n")
    assert check_data(own_shapes, task="segmentation") == before


@pytest.mark.parametrize("is_tagged", [False, True])
@pytest.mark.parametrize(
    ("dtype", "marker"), [("f4", -9999), ("f4", -3.4028234e38), ("i2", -32768)]
)
def test_value_range_excludes_no_data(own_shapes, dtype, marker, is_tagged):
    for file in own_shapes.glob("images/*/*.png"):
        pixels = np.array(Image.open(file), dtype)
        pixels[0, :2] = [[marker], [255]]
        tags = [(42113, "s", 0, str(marker))] * is_tagged
        tifffile.imwrite(file.with_suffix(".tif"), pixels, photometric="rgb", extratags=tags)
        file.unlink()
    pixels_read = read_dataset(own_shapes, "segmentation").image_format.read(
        str(file.with_suffix(".tif"))
    )
    assert pixels_read[0, 0, 0] == 0 and np.allclose(pixels_read[1:, :, ::-1], pixels[1:], atol=2)


def test_band_count_ignores_sparse_alpha(own_shapes):
    for index, file in enumerate(own_shapes.glob("images/*/*.png")):
        image = Image.open(file).convert("RGBA")
        image.putpixel((0, 0), (0, 0, 0, 255 if index else 254))
        image.save(file)
    assert read_dataset(own_shapes).image_format.bands == 3


def test_image_format_rejects_other_bit_depth():
    twelve = ImageFormat(ranges={"uint16": (0, 4095)})
    for model, data in (
        (ImageFormat(), twelve),
        (twelve, ImageFormat(ranges={"uint16": (0, 65535)})),
    ):
        with pytest.raises(InputError, match="uint16 values"):
            model.check_compatible(data, "the data")
    pixels = np.random.default_rng(0).integers(65536, size=(64, 64, 3), dtype=np.uint16)
    with pytest.raises(InputError, match="trained on 0 to 4095"):
        twelve.convert(pixels, "a.png")
    with pytest.warns(match="almost black"):
        twelve.convert(pixels >> 9, "a.png")


def test_reader_skips_outputs_and_outputs_keep_labels(own_shapes, cli):
    os.remove(own_shapes / "instances_val.json")
    before = [check_data(own_shapes, task=task)["splits"] for task in ("detection", "segmentation")]
    for config in (DETECTOR, SEGMENTER):
        inside = dict(work_dir=own_shapes / config.stem, show_dir=own_shapes / "images/drawn")
        run = train(config, data=own_shapes, **ONE_STEP, **inside)
        for out in (own_shapes / "eval", own_shapes):
            cli("predict", run.best, own_shapes / "images/val", "--out", out, "--overwrite")
    after = [check_data(own_shapes, task=task)["splits"] for task in ("detection", "segmentation")]
    assert after == before
    with pytest.raises(InputError, match="would replace an annotation file"):
        evaluate(run.best, data=own_shapes, out=own_shapes / "instances_train.json")
    shutil.copytree(own_shapes / "masks/val", "mine/labels")
    command = "predict", run.best, own_shapes / "images/val", "--out", "mine", "--overwrite"
    assert "not marked as a prediction" in cli(*command, status=2)


def test_train_accepts_non_utf8_file_names(own_shapes):
    for kind in ("images", "masks"):
        shutil.rmtree(own_shapes / kind / "val")
        for file in list(own_shapes.glob(f"{kind}/train/*")):
            file.rename(file.with_name(os.fsdecode(b"caf\xe9") + file.name))
    run = train(SEGMENTER, data=own_shapes, **ONE_STEP)
    assert b"caf\xe9" in (run.work_dir / "held_out.txt").read_bytes()


@pytest.mark.parametrize("seed", range(8))
def test_lazy_masks_match_bitmap_masks(seed):
    generator = np.random.default_rng(seed)
    height, width = generator.integers(20, 90, 2).tolist()
    pixels = np.uint8(generator.random((3, height, width)) < 0.5)
    encoded = [rle.encode(np.asfortranarray(mask)) for mask in pixels]
    scale, results = tuple(generator.integers(10, 150, 2).tolist()), []
    for masks in (
        LazyMasks(encoded, np.arange(height), np.arange(width)),
        BitmapMasks(pixels, height, width),
    ):
        masks = masks.flip(("horizontal", "vertical", "diagonal")[seed % 3])[[2, 0]]
        masks = masks.crop(np.array([3, -2, 70, 18]))
        assert len(masks) == 2 and (results or "masks" not in vars(masks))
        results.append([masks.rescale(scale).masks, masks.resize(scale).masks, masks.areas])
    assert all(map(np.array_equal, *results))
