"""Reading COCO panoptic datasets, and loading their labels."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdet.datasets import CocoPanopticDataset
from PIL import Image

from swin_dense import InputError, check_data
from swin_dense.config.loading import load_config
from swin_dense.datasets.panoptic import PanopticDataset
from swin_dense.datasets.reader import read_dataset
from swin_dense.tasks import get_task
from tests.helpers import edit_json
from tests.helpers.panoptic import (
    CATEGORIES,
    PANOPTIC_MODEL,
    decode_rgb_ids,
    save_segment_ids,
    write_panoptic_dataset,
)

JSON_FILE = Path("data/annotations/panoptic_train2017.json")
PNG_FILE = Path("data/annotations/panoptic_train2017/t0.png")


@pytest.fixture(autouse=True)
def root(fresh_state):
    return write_panoptic_dataset(Path("data"))


def summarize_dataset():
    index = read_dataset("data")
    labels = {
        split: [[(s.id, s.name, s.box, s.area, s.crowd) for s in x.instances] for x in samples]
        for split, samples in index.splits.items()
    }
    return index.classes, index.stuff_classes, index.category_ids, labels, index.warnings


def test_check_data_orders_things_first_and_uses_every_file(root, cli):
    report = json.loads(cli("check-data", root, "--json", "--show-dir", "shown"))
    assert (report["task"], report["format"]) == ("panoptic", "coco-panoptic")
    assert report["classes"] == ["ball", "box", "sky", "grass"]
    assert (report["warnings"], report["skipped"]) == ([], {})
    counts = report["splits"]["train"]["segments"]
    assert (counts["ball"] + counts["box"], counts["sky"]) == (11, 4)
    assert read_dataset(root).category_ids == [3, 7, 2, 9]
    assert len(list(Path("shown/val").iterdir())) == 3


def edit_segment(**values):
    edit_json(JSON_FILE, lambda c: c["annotations"][0]["segments_info"][0].update(values))


def write_numbers_as_text():
    text = JSON_FILE.read_text()
    JSON_FILE.write_text(json.dumps(json.loads(text, parse_int=str)))


def use_png_photos():
    for path in list(Path("data").glob("*/*.jpg")):
        Image.open(path).save(path.with_suffix(".png"))
        path.unlink()
    for path in JSON_FILE.parent.glob("*.json"):
        path.write_text(path.read_text().replace(".jpg", ".png"))


EQUIVALENT_EDITS = {
    "utf-16": lambda: JSON_FILE.write_text(JSON_FILE.read_text(), "utf-16"),
    "bom": lambda: JSON_FILE.write_text(JSON_FILE.read_text(), "utf-8-sig"),
    "text numbers": write_numbers_as_text,
    "stale geometry": lambda: edit_segment(area=0, bbox=None),
    "png photos": use_png_photos,
    "palette": lambda: Image.open(PNG_FILE).quantize().save(PNG_FILE),
    "alpha": lambda: Image.open(PNG_FILE).convert("RGBA").save(PNG_FILE),
    "other directory": lambda: PNG_FILE.parent.rename("data/panoptic_train2017"),
    "other name": lambda: JSON_FILE.rename("data/annotations/train.json"),
}


@pytest.mark.parametrize("name", EQUIVALENT_EDITS)
def test_equivalent_files_give_same_dataset(name):
    expected = summarize_dataset()
    EQUIVALENT_EDITS[name]()
    assert summarize_dataset() == expected


INVALID_EDITS = {
    "lists t0.png, which .* lacks": PNG_FILE.unlink,
    "are missing. Put them in": lambda: shutil.rmtree(PNG_FILE.parent),
    "is 36x28, but": lambda: Image.open(PNG_FILE).resize((36, 28), 0).save(PNG_FILE),
    "expected 8-bit RGB": lambda: Image.open(PNG_FILE).convert("L").save(PNG_FILE),
    "but its annotation lists": lambda: save_segment_ids(np.ones((56, 72), int), PNG_FILE),
    "over the limit of 20,000": lambda: save_segment_ids(
        np.arange(40_000).reshape(200, 200), PNG_FILE
    ),
    "needs an id from 1": lambda: edit_segment(id=0),
    "category_id 99": lambda: edit_segment(category_id=99),
    "predictions and not": lambda: edit_segment(score=0.5),
    "isthing=None": lambda: edit_json(JSON_FILE, lambda c: c["categories"][0].pop("isthing")),
    "both a thing and stuff": lambda: edit_json(
        JSON_FILE, lambda c: c["categories"][0].update(isthing=1)
    ),
    "two annotations": lambda: edit_json(
        JSON_FILE, lambda c: c["annotations"].append(c["annotations"][0])
    ),
    "t0.jpg for two image ids": lambda: edit_json(
        JSON_FILE, lambda c: c["images"][1].update(file_name="t0.jpg")
    ),
    "Expecting value: line 1": lambda: JSON_FILE.write_text(""),
    "not valid JSON": lambda: JSON_FILE.write_text(JSON_FILE.read_text()[:-9]),
    "take up to 255": lambda: edit_json(
        JSON_FILE,
        lambda c: c["categories"].extend(dict(id=n, name=n, isthing=1) for n in range(10, 262)),
    ),
}


@pytest.mark.parametrize("message", INVALID_EDITS)
def test_invalid_files_are_rejected(message, root):
    INVALID_EDITS[message]()
    with pytest.raises(InputError, match=message):
        check_data(root)


def test_mismatched_segments_and_unannotated_images_are_reported(root):
    edit_segment(id=1)
    edit_json(JSON_FILE, lambda content: content["annotations"].pop())
    report = check_data(root)
    for text in ("lack a listed segment", "ids that are not listed", "have no annotation"):
        assert sum(text in warning for warning in report["warnings"]) == 1
    assert report["splits"]["train"]["images"] == 3
    assert report["splits"]["train"]["segments"]["sky"] == 2


def test_task_selects_between_instance_and_panoptic_files(root):
    content = json.loads(JSON_FILE.read_text())
    boxes = [dict(id=n, image_id=n, category_id=3, bbox=[1, 1, 9, 9]) for n in range(5, 9)]
    instances = content | dict(annotations=boxes, categories=CATEGORIES[1:2])
    JSON_FILE.with_name("instances_train2017.json").write_text(json.dumps(instances))
    assert check_data(root)["classes"] == ["ball"]
    assert len(check_data(root, task="panoptic")["classes"]) == 4


def test_merged_datasets_keep_things_first(root):
    categories = [CATEGORIES[0], dict(id=1, name="kite", isthing=1), *CATEGORIES[2:]]
    other = write_panoptic_dataset(Path("other"), size=(50, 70), categories=categories)
    spec = read_dataset([root, other], "panoptic").spec
    assert (spec.classes, spec.stuff_count) == (["ball", "box", "kite", "sky", "grass"], 2)
    for path in other.glob("annotations/*.json"):
        edit_json(path, lambda content: content["categories"][1].update(isthing=1))
    with pytest.raises(InputError, match="sky is a thing in"):
        read_dataset([root, other], "panoptic")


def test_training_samples_match_mmdet(root, monkeypatch):
    stand_in = SimpleNamespace(utils=SimpleNamespace(rgb2id=decode_rgb_ids))
    monkeypatch.setitem(sys.modules, "panopticapi", stand_in)
    edit_json(JSON_FILE, lambda c: c["categories"].sort(key=lambda item: -item["isthing"]))
    config, metainfo = (
        load_config(str(PANOPTIC_MODEL), {}),
        dict(classes=read_dataset(root).classes),
    )
    get_task(config).set_image_size(config, 50, 80)
    upstream = CocoPanopticDataset(
        str(JSON_FILE),
        metainfo,
        data_prefix=dict(img="data/train2017", seg=str(PNG_FILE.parent)),
        pipeline=config.train_dataloader.dataset.pipeline,
    )
    get_task(config).prepare_evaluation(config)
    del sys.modules["panopticapi"]
    pipeline = config.train_dataloader.dataset.pipeline
    datasets = PanopticDataset(root, "train", metainfo=metainfo, pipeline=pipeline), upstream
    for seed in range(12):
        tensors = []
        for dataset in datasets:
            np.random.seed(seed)
            image, sample = dataset[seed % 4].values()
            things = sample.gt_instances
            masks = things.masks.to_tensor(torch.uint8, "cpu")
            tensors.append(
                [image, sample.gt_sem_seg.sem_seg, things.labels, things.bboxes.tensor, masks]
            )
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
