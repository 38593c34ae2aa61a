"""One dataset in every format reads the same."""

import base64
import copy
import functools
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import DATASETS, init_default_scope
from PIL import Image

import swin_dense
from swin_dense import InputError
from swin_dense.config.loading import load_config
from swin_dense.datasets.declarations import MAX_LABEL_FILE_BYTES
from swin_dense.datasets.reader import read_dataset
from swin_dense.datasets.synthetic import write_shapes_dataset
from swin_dense.tasks import get_task
from tests.helpers import DETECTOR, HIGH_LR_OPTIONS, SEGMENTER, edit_json, mark_slow
from tests.helpers.datasets import (
    CLASS_NAMES,
    MASK_WRITERS,
    OBJECT_WRITERS,
    write_coco,
    write_datasets,
    write_file,
    write_labelme,
    write_voc,
    write_yolo,
)

load_cached_config = functools.cache(lambda path: load_config(str(path), {}))


def load_tensors(config, root):
    config = copy.deepcopy(load_cached_config(config))
    task = get_task(config)
    data = read_dataset(root, task.name)
    task.configure_dataset(config, data, data.spec, "val")
    task.set_image_size(config, 64, 64)
    init_default_scope(config.default_scope)
    actual = []
    for loader in (config.train_dataloader, config.val_dataloader):
        np.random.seed(0)
        dataset = DATASETS.build(loader.dataset)
        for item in map(dataset.__getitem__, range(len(dataset))):
            actual.append(item["inputs"])
            if objects := item["data_samples"].get("gt_instances"):
                actual += [objects.bboxes.tensor, objects.labels]
                actual += [objects.masks.masks] if "masks" in objects else []
            else:
                actual.append(item["data_samples"].gt_sem_seg.data)
    return actual, [list(data.count_split(split)[data.unit].values()) for split in data.splits]


@pytest.mark.parametrize("seed", [0, mark_slow(1), mark_slow(2)])
@pytest.mark.parametrize("variant", ["boxes", "polygons", "label maps"])
def test_formats_yield_identical_tensors(variant, seed):
    config, writers = (
        (SEGMENTER, OBJECT_WRITERS | MASK_WRITERS)
        if variant == "label maps"
        else (DETECTOR, OBJECT_WRITERS)
    )
    first, *others = (
        load_tensors(config, name) for name in write_datasets(writers, seed, variant != "boxes")
    )
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_formats_yield_identical_metrics_and_keep_category_ids(cli):
    names = write_datasets(OBJECT_WRITERS, 0)
    run = swin_dense.train(
        DETECTOR,
        data="yolo",
        max_iters=40,
        image_size=(64, 64),
        seed=0,
        cfg_options=HIGH_LR_OPTIONS,
    )
    assert max(run.metrics.values()) > 0 and (run.work_dir / "first_batch.jpg").is_file()
    assert all(swin_dense.evaluate(run.best, data=name) == run.metrics for name in names)
    cli("predict", run.best, "voc/JPEGImages/p0.png", "--out", "out")
    categories = json.loads(Path("out/predictions.json").read_text())["categories"]
    assert categories == [{"id": n, "name": name} for n, name in enumerate(CLASS_NAMES)]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("yolo/train/labels/p1.txt", "0 30 40 10 10", "p1.txt: line 1"),
        ("yolo/train/labels/p1.txt", "0 .5 .5 .2 .2 .9", "p1.txt: line 1"),
        ("yolo/train/labels/p1.txt", "0 0,5 0,5 0,2 0,2", "p1.txt: line 1"),
        ("yolo/train/labels/p1.txt", "\n3 .5 .5 .2 .2", "line 2 has the class 3"),
        ("yolo/data.yaml", "train: gone\nnames: [a, b, c]", "train path gone does not exist"),
        ("yolo/data.yaml", "nc: 2\nnames: [a, b, c]", "another count"),
        ("yolo/data.yaml", "names: !!python/object/apply:os.getcwd []", "needs `names`"),
        ("voc/Annotations/p1.xml", "<annotation><object>", "p1.xml is not plain, valid XML"),
        ("voc/Annotations/p1.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "not plain"),
        ("voc/Annotations/p1.xml", "<annotation><object/></annotation>", "has no bndbox"),
        ("labelme/train/p1.json", '{"shapes": [{"label": "a"}]}', "p1.json has a shape"),
        ("labelme/train/p1.json", '{"shapes": [', "p1.json is not valid JSON"),
        ("labelme/train/p1.json", '{"shapes": [], "imageWidth": 9, "imageHeight": 9}', "9x9"),
        ("roboflow/val/_classes.csv", "0, a\n1, b", "list different classes"),
        ("cityscapes/label_colors.txt", "0 0 0 a\n0 0 0 b", "contains the label 3"),
    ],
)
def test_read_dataset_names_malformed_file(file, content, message):
    (name,) = write_datasets(
        {file.split("/")[0]: (OBJECT_WRITERS | MASK_WRITERS)[file.split("/")[0]]}, 0
    )
    write_file(Path(file), content)
    with pytest.raises(InputError, match=message):
        read_dataset(name)


def test_yolo_reads_split_lists_and_background_images():
    write_datasets({"yolo": write_yolo}, 0)
    Path("yolo/train/labels/p1.txt").unlink()
    write_file(
        Path("yolo/data.yaml"),
        "path: /old/set\ntrain: a.txt\nval: [valid]\nnames: {2: c, 0: a, 1: b}",
    )
    write_file(Path("yolo/a.txt"), "data/train/images/p0.png\n./data/train/images/p1.png\n")
    report = swin_dense.check_data("yolo")
    assert [split["images"] for split in report["splits"].values()] == [2, 2]
    assert report["classes"] == ["a", "b", "c"]
    assert all(text in str(report["warnings"]) for text in ("3 of 7 images", "1 of 2 images"))


@pytest.mark.parametrize(("name", "suffix"), [("labelme", "json"), ("voc", "xml"), ("yolo", "txt")])
def test_read_dataset_rejects_oversized_label_file(name, suffix):
    write_datasets({name: OBJECT_WRITERS[name]}, 0)
    with next(Path(name).rglob(f"p0.{suffix}")).open("ab") as file:
        file.truncate(MAX_LABEL_FILE_BYTES + 1)
    with pytest.raises(InputError, match=f"p0.{suffix} is over the limit"):
        read_dataset(name)


def test_labelme_and_voc_read_every_shape_type():
    write_datasets({"labelme": write_labelme, "voc": write_voc}, 0)
    Image.fromarray(np.eye(4, dtype=np.uint8) * 255).save(patch := io.BytesIO(), "PNG")
    shapes = [
        dict(shape_type="circle", points=[[20, 20], [23, 24]]),
        dict(shape_type="linestrip", points=[[10, 30], [30, 30]]),
        dict(
            shape_type="mask",
            points=[[5, 6], [8, 9]],
            mask=base64.b64encode(patch.getvalue()).decode(),
        ),
        dict(points=[[0, 0], [4, 0], [4, 4]], group_id=0),
        dict(shape_type="rectangle", points=[[9, 9], [7, 7]], group_id=0),
        dict(label="__ignore__", shape_type="rectangle", points=[[40, 40], [45, 45]]),
    ]
    width, height = Image.open("labelme/train/p0.png").size
    content = dict(
        shapes=[{"label": "a"} | s for s in shapes], imageWidth=width, imageHeight=height
    )
    edit_json(Path("labelme/train/p0.json"), lambda old: old.update(content))
    boxes = [instance.box for instance in read_dataset("labelme").samples[0].instances]
    assert np.allclose(boxes, [(15, 15, 10, 10), (10, 25, 20, 10), (5, 6, 4, 4), (0, 0, 9, 9)])
    assert read_dataset("labelme", "segmentation").count_split("train")["ignored_pixels"] == 25

    box = "<bndbox><xmin>0</xmin><ymin>20</ymin><xmax>30</xmax><ymax>30</ymax></bndbox>"
    rotation = (
        "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    )
    objects = (
        f"<object><name>a</name>{box}{more}</object>"
        for more in (rotation, "<difficult>1</difficult>")
    )
    write_file(Path("voc/Annotations/p0.xml"), f"<annotation>{''.join(objects)}</annotation>")
    actual = [
        (instance.box, instance.crowd) for instance in read_dataset("voc").samples[0].instances
    ]
    assert actual == [((10, 10, 10, 30), False), ((0, 20, 30, 10), True)]


@pytest.mark.parametrize(
    ("config", "other"), [mark_slow(DETECTOR, "labelme"), (SEGMENTER, "labelme_export")]
)
def test_merge_matches_classes_by_name(config, other, cli):
    write_datasets({other: (OBJECT_WRITERS | MASK_WRITERS)[other]}, 1)
    write_shapes_dataset(Path("shapes"), train=4, val=2, size=64)
    for file in Path("shapes").glob("*.*"):
        file.write_text(file.read_text().replace("square", "no"))
    separate = [load_tensors(config, name)[1][0] for name in ("shapes", other)]
    joined = load_tensors(config, ["shapes", other])[1][0]
    assert (
        sum(joined) == sum(map(sum, separate)) and joined[-4] == separate[0][-2] + separate[1][-2]
    )
    data = "--data", "shapes", "--data", other
    cli("train", config, *data, "--work-dir", "run", "--image-size", 64, 64, "--max-iters", 2)
    cli("train", config, "--work-dir", "run", "--resume", "--max-iters", 3)
    assert swin_dense.Predictor("run/best.pth").classes[-5:] == [
        "disc",
        "no",
        "triangle",
        "bolt",
        "wäsher",
    ]
    assert "4 val" in cli("test", "run/best.pth", *data) and "2 val" in cli(
        "test", "run/best.pth", *data[2:]
    )
    assert "already part" in cli("test", "run/best.pth", *data, "--data", "shapes", status=2)


def test_merge_excludes_val_copies_of_other_train_split():
    write_datasets({"coco": write_coco, "labelme": write_labelme}, 0)
    shutil.move("labelme/val/p5.png", "labelme/train")
    shutil.move("labelme/val/p5.json", "labelme/train")
    assert {
        Path(s.image).stem for s in read_dataset(["coco", "labelme"], "detection").splits["val"]
    } == {"p6"}


@pytest.mark.parametrize("name", ["yolo", "voc", "labelme", "roboflow_masks", "cityscapes"])
def test_read_dataset_reads_sample_exports(name, shared):
    data = read_dataset(shared / "formats" / name)
    assert [len(s) for s in data.splits.values()] == ([9, 2] if name == "labelme" else [8, 3])
    if data.task == "detection":
        (first,) = (sample for sample in data.samples if sample.image.endswith("p1.jpg"))
        assert (first.instances[0].name, first.instances[0].box) == ("nut", (4, 62, 27, 28))
