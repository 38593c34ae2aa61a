"""The reader, and the tensors and scores that follow from it."""

import json
import random
import shutil

import numpy as np
import pytest
import tifffile
import torch
from mmengine.evaluator import Evaluator
from mmengine.registry import DATASETS, init_default_scope
from PIL import Image
from pycocotools import mask as rle

from swin_dense import InputError
from swin_dense.config.loading import load_config
from swin_dense.datasets.reader import read_dataset
from swin_dense.datasets.validation.instances import decode_rle_counts
from swin_dense.tasks import TASKS
from tests.helpers import DETECTOR, SEGMENTER, SHARED, edit_json, mark_slow
from tests.helpers.datasets import edit_masks

EXPECTED = SHARED / "messy/expected.json"
MESSY = json.loads(EXPECTED.read_bytes()) if EXPECTED.exists() else {}


def build_datasets(root, task):
    """The config and dataset, and the training samples without their random augmentation."""
    config = load_config(str(DETECTOR if task == "detection" else SEGMENTER), {})
    data = read_dataset(str(root), task)
    TASKS[task].configure_dataset(config, data, data.spec, "val")
    init_default_scope(config.default_scope)
    options = config.train_dataloader.dataset
    options.pipeline = [s for s in options.pipeline if "Load" in s.type or "Pack" in s.type]
    return (
        config,
        data,
        {split: DATASETS.build({**options, "split": split}) for split in data.splits},
    )


def assert_tensors_match_and_score_perfectly(root, task):
    config, data, datasets = build_datasets(root, task)
    for split, dataset in datasets.items():
        samples = [item["data_samples"] for item in map(dataset.__getitem__, range(len(dataset)))]
        for sample in samples:
            if task == "detection":
                ground_truth = sample.pred_instances = sample.gt_instances.clone()
                ground_truth.bboxes, ground_truth.scores = (
                    ground_truth.bboxes.tensor,
                    torch.ones(len(ground_truth)),
                )
                if data.has_masks:
                    ground_truth.masks = ground_truth.masks.to_tensor(torch.bool, "cpu")
            else:
                sample.pred_sem_seg = sample.gt_sem_seg
        labels = torch.cat(
            [
                s.gt_instances.labels if task == "detection" else s.gt_sem_seg.data.flatten()
                for s in samples
            ]
        )
        counted = data.count_split(split)["instances" if task == "detection" else "pixels"]
        assert labels.bincount(minlength=256)[: len(counted)].tolist() == list(counted.values())
        evaluator = Evaluator(
            config.val_evaluator | ({"split": split} if task == "detection" else {})
        )
        evaluator.dataset_meta = dataset.metainfo
        evaluator.process(samples)
        scores = evaluator.evaluate(len(samples))
        if task == "detection":
            assert scores["coco/bbox_mAP"] == 1
            assert not data.has_masks or scores["coco/segm_mAP"] == 1
        else:
            assert scores["mIoU"] == 100


@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_metrics_are_perfect_for_ground_truth(shapes, task):
    assert_tensors_match_and_score_perfectly(shapes, task)


def edit_coco(key, change):
    def edit(root):
        for path in root.glob("*.json"):
            edit_json(path, lambda content: change(content[key]))

    return edit


def edit_each_annotation(change):
    return edit_coco("annotations", lambda items: [change(item) for item in items])


def resave(pattern, convert, ending=".png"):
    def edit(root):
        for path in list(root.glob(pattern)):
            image = convert(Image.open(path))
            path.unlink()
            image.save(path.with_name(path.stem + ending))

    return edit


def write_color_masks(root):
    colors = np.uint8([[0, 0, 0], [9, 0, 0], [0, 9, 0], [0, 0, 9]])
    edit_masks(root, lambda mask: colors[mask])
    names = (root / "classes.txt").read_text().split()
    lines = (f"{name}:{r},{g},{b}::" for name, (r, g, b) in zip(names, colors, strict=True))
    (root / "labelmap.txt").write_text("\n".join(lines))


def convert_to_rle(annotation):
    encoded = rle.merge(rle.frPyObjects(annotation["segmentation"], 64, 64))
    annotation["segmentation"] = encoded | {"counts": encoded["counts"].decode()}


# Each edit leaves the label counts as they are.
ODD_DATASETS = {
    "det_unsorted_categories": edit_coco("categories", list.reverse),
    "det_repeated_ids": edit_each_annotation(lambda a: a.update(id=0)),
    "det_missing_fields": edit_each_annotation(lambda a: (a.pop("area"), a.pop("iscrowd"))),
    "det_boxes_only": edit_each_annotation(lambda a: a.update(segmentation=[])),
    "det_manual_score": edit_each_annotation(lambda a: a.update(score=1.0)),
    "det_rle": edit_each_annotation(convert_to_rle),
    "det_empty_box": edit_coco(
        "annotations", lambda a: a.append(a[0] | {"bbox": [3, 3, 0, 0], "segmentation": []})
    ),
    "det_suffix_case": resave("images/*/*", Image.Image.copy, ".PNG"),
    "det_grayscale": resave("images/*/*", lambda image: image.convert("L")),
    "seg_palette": resave("masks/*/*", lambda mask: mask.convert("P")),
    "seg_gray_rgb": resave("masks/*/*", lambda mask: mask.convert("RGB")),
    "seg_16_bit": resave("masks/*/*", lambda mask: mask.convert("I;16")),
    "seg_mask_suffix": resave("masks/*/*", Image.Image.copy, "_mask.png"),
    "seg_tiff_images": resave("images/*/*", Image.Image.copy, ".tif"),
    "seg_colors": write_color_masks,
}


@pytest.mark.parametrize("case", ODD_DATASETS)
def test_odd_dataset_reads_as_the_clean_one(own_shapes, case):
    task = "detection" if case.startswith("det") else "segmentation"
    expected = read_dataset(own_shapes, task).build_report()
    ODD_DATASETS[case](own_shapes)
    actual = read_dataset(own_shapes, task).build_report()
    assert (actual["classes"], actual["splits"]) == (expected["classes"], expected["splits"])
    assert_tensors_match_and_score_perfectly(own_shapes, task)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (resave("masks/val/0001*", Image.Image.copy, ".jpg"), "0001.jpg is a JPEG"),
        (resave("masks/val/0001*", lambda m: m.resize((32, 32))), "0001.png was made for 32x32"),
        (resave("masks/val/0001*", Image.Image.copy, "x.png"), "No mask.*val/0001.png"),
        (
            resave("masks/val/0001*", lambda m: m.point(lambda _: 9)),
            "0001.png contains the label 9",
        ),
    ],
)
def test_odd_masks_are_rejected(own_shapes, edit, message):
    edit(own_shapes)
    with pytest.raises(InputError, match=message):
        read_dataset(own_shapes, "segmentation")


@pytest.mark.parametrize("case", MESSY)
def test_check_data_matches_shared_cases(case, cli):
    root, expected = SHARED / "messy" / case, MESSY[case]
    if "refuses" in expected:
        message = cli("check-data", root, status=2).replace(case, "").lower()
        assert all(part.lower() in message for part in expected["refuses"])
        return
    report = json.loads(cli("check-data", root, "--json"))
    for part in expected.get("warns", ()):
        assert part.lower() in " ".join(report["warnings"]).replace(case, "").lower()
    unit = "instances" if report["task"] == "detection" else "pixels"
    for name in report["classes"]:
        actual, expected_counts = (
            [row[unit].get(name, 0) for row in r["splits"].values()] for r in (report, expected)
        )
        assert actual == expected_counts or (
            len(expected_counts) == 1 and [sum(actual)] == expected_counts
        )
    assert_tensors_match_and_score_perfectly(root, report["task"])


@pytest.mark.parametrize(
    "name", ["coco", "exports/roboflow_facade", "exports/cvat_voc_boxes", "ade20k"]
)
def test_metrics_are_perfect_for_real_ground_truth(shared, name):
    task = "segmentation" if name == "ade20k" else "detection"
    assert_tensors_match_and_score_perfectly(shared / "data" / name, task)


def read_objects(root):
    data = read_dataset(root)
    return {
        (split, sample.image.rsplit("/")[-1]): [(i.name, i.box) for i in sample.instances]
        for split, samples in data.splits.items()
        for sample in samples
    }


@pytest.mark.parametrize("seed", range(12))
def test_coco_is_invariant_to_ids_order_paths_and_encoding(own_shapes, seed):
    clean, generator = read_objects(own_shapes), random.Random(seed)
    for file in own_shapes.glob("*.json"):
        content = json.loads(file.read_text())
        for part, reference in (("images", "image_id"), ("categories", "category_id")):
            new = dict(
                zip(
                    (item["id"] for item in content[part]),
                    generator.sample(range(9), 9),
                    strict=False,
                )
            )
            for item in content[part]:
                item["id"] = generator.choice([int, str])(new[item["id"]])
            for item in content["annotations"]:
                item[reference], item["id"] = (
                    generator.choice([int, float, str])(new[item[reference]]),
                    0,
                )
            generator.shuffle(content[part])
        for image in content["images"]:
            directory = generator.choice(
                ["", "C:\\Users\\me\\images\\", "/mnt/old/images/", "../images/"]
            )
            image["file_name"] = directory + generator.choice([str.upper, str])(image["file_name"])
        file.write_text(
            json.dumps(content), encoding=generator.choice(["utf-8", "utf-8-sig", "utf-16"])
        )
    assert read_objects(own_shapes) == clean


def test_coco_reads_labelme_converter_output(own_shapes):
    (own_shapes / "set").mkdir()
    shutil.move(own_shapes / "images/train", own_shapes / "set/JPEGImages")
    shutil.move(own_shapes / "masks/train", own_shapes / "set/Visualization")
    shutil.move(own_shapes / "instances_train.json", file := own_shapes / "set/annotations.json")
    edit_json(
        file,
        lambda c: c["categories"].insert(0, dict(id=0, name="_background_", supercategory=None)),
    )
    edit_json(
        file, lambda c: [i.update(file_name=f"JPEGImages/{i['file_name']}") for i in c["images"]]
    )
    data = read_dataset(own_shapes / "set")
    assert data.classes == ["disc", "square", "triangle"] and data.held_out
    assert all("JPEGImages" in sample.image for sample in data.splits["train"])
    moved = read_dataset(shutil.move(own_shapes / "set", own_shapes / "moved"))
    assert [s.image[-8:] for s in moved.splits["val"]] == [s.image[-8:] for s in data.splits["val"]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["annotations"][0].update(bbox=[1, 2, 3]), "four numbers"),
        (lambda c: c["annotations"][0].update(bbox=[1, 2, float("nan"), 4]), "four numbers"),
        (lambda c: c["annotations"][0].update(category_id=77), "category_id 77"),
        (lambda c: c["annotations"][0].pop("image_id"), "each with image_id"),
        (lambda c: c["annotations"][0].update(segmentation=dict(size=[64, 64], counts=[5])), "RLE"),
        (
            lambda c: [a.update(bbox=[0.1, 0.1, 0.5, 0.5]) for a in c["annotations"]],
            "not fractions",
        ),
        (lambda c: [a.update(iscrowd=1) for a in c["annotations"]], "set iscrowd to 0"),
        (lambda c: c["images"][0].update(width=128), "128x64"),
        (lambda c: c["images"][1].update(id=0), "its own id"),
        (lambda c: c["images"][0].update(file_name="0003.png"), "0003.png"),
    ],
)
def test_coco_rejects_malformed_annotations(own_shapes, change, message):
    edit_json(own_shapes / "instances_val.json", change)
    with pytest.raises(InputError, match=f"instances_val.json.*{message}"):
        read_dataset(own_shapes)


def test_scan_cache_is_invalidated_by_file_change(own_shapes):
    read_dataset(own_shapes)
    file = own_shapes / "images/train/0001.png"
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(InputError, match=r"0001\.png cannot be read"):
        read_dataset(own_shapes)


@pytest.mark.parametrize("seed", range(10))
def test_decode_rle_counts_matches_pycocotools(seed):
    generator = np.random.default_rng(seed)
    mask = np.asfortranarray(
        generator.random(generator.integers(1, 300, 2)) < generator.random() ** 4, np.uint8
    )
    assert sum(decode_rle_counts(rle.encode(mask)["counts"].decode())) == mask.size


def test_masks_accept_sparse_unnamed_values(own_shapes):
    (own_shapes / "classes.txt").unlink()
    for file in own_shapes.glob("masks/*/*.png"):
        Image.fromarray(np.asarray(Image.open(file)).astype(np.uint16) * 1000).save(file)
    assert read_dataset(own_shapes, "segmentation").classes == ["0", "1000", "2000", "3000"]
    assert_tensors_match_and_score_perfectly(own_shapes, "segmentation")


@pytest.mark.parametrize(
    ("text", "message"),
    [("a\n\nb\nc\n", "line 2 is blank"), ("a\nb\na\nc", "line 3 repeats"), ("a\nb", "label 3")],
)
def test_masks_reject_inconsistent_class_list(own_shapes, text, message):
    (own_shapes / "classes.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_dataset(own_shapes, "segmentation")


def replace_images(root, make):
    """Make each image a TIFF, and return the first."""
    images = []
    for file in sorted(root.glob("images/*/*.png")):
        images.append(make(np.random.default_rng(len(images))))
        layout = "contig" if images[-1].shape[-1] == 4 else None
        tifffile.imwrite(
            file.with_suffix(".tif"),
            images[-1],
            photometric="minisblack",
            compression="lzw",
            planarconfig=layout,
        )
        file.unlink()
    for file in root.glob("*.json"):
        file.write_text(file.read_text().replace(".png", ".tif"))
    return images[0]


@pytest.mark.parametrize("task", ["detection", "segmentation"])
@pytest.mark.parametrize("shape", [mark_slow((64, 64)), mark_slow((64, 64, 4)), (6, 64, 64)])
def test_image_format_preserves_depth_and_bands(own_shapes, task, shape, cli):
    first = replace_images(
        own_shapes, lambda generator: generator.integers(4096, size=shape, dtype=np.uint16)
    )
    inputs = build_datasets(own_shapes, task)[2]["train"][0]["inputs"].numpy()
    bands = first if shape[0] == 6 else np.atleast_3d(first).transpose(2, 0, 1)
    assert len(inputs) == max(3, len(bands))
    assert ((inputs * 4095 / 255).round() == bands).all()
    config = DETECTOR if task == "detection" else SEGMENTER
    shared = ("--data", own_shapes, "--work-dir", "run")
    cli("train", config, *shared, "--max-iters", 2, "--image-size", 64, 64)
    cli("test", config, "run/iter_2.pth", *shared, "--show-dir", "drawn")


@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_check_data_reports_and_draws_labels(shapes, task, cli, tmp_path):
    assert "7 train, 3 val" in cli("check-data", shapes, "--task", task, "--show-dir", "drawn")
    image = np.asarray(Image.open(next(tmp_path.glob("drawn/val/00000*"))), dtype=int)
    change = abs(image - np.asarray(Image.open(shapes / "images/val/0000.png"))).max(axis=2)
    assert change[np.asarray(Image.open(shapes / "masks/val/0000.png")) > 0].mean() > 25
