"""`swin-dense predict` and `Predictor`."""

import errno
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_dense import InputError, Predictor
from swin_dense.benchmark.workload import Workload
from swin_dense.checkpoint.allowlist import check_config_allowed
from swin_dense.checkpoint.loading import load_stored_config
from swin_dense.checkpoint.metadata import CheckpointMetadata
from swin_dense.cli import main
from swin_dense.config.initial_weights import clear_init_cfg
from swin_dense.config.loading import list_packaged_configs, load_config
from swin_dense.datasets import image_io
from swin_dense.datasets.synthetic import write_shapes_dataset
from swin_dense.ops import graphs
from swin_dense.structures.masks import Mask
from swin_dense.visualization.drawing import get_label_color
from tests.helpers import DETECTOR, ROOT, SEGMENTER

SAVED_DETECTOR, SAVED_SEGMENTER = (
    ROOT / f"tests/fixtures/{name}_format_1.pth" for name in ("mask_rcnn", "upernet")
)


def train(config, data, directory, *flags):
    arguments = "train", config, "--data", data, "--work-dir", directory, "--image-size", 64, 64
    assert main([str(argument) for argument in (*arguments, "--seed", 0, *flags)]) == 0
    return Path(directory, "best.pth")


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    root = tmp_path_factory.mktemp("detector")
    write_shapes_dataset(root / "data", train=6, val=1, size=64)
    for path in (root / "data").rglob("*.json"):
        content = json.loads(path.read_text())
        for item in content["categories"]:
            item["id"] *= 10
        for item in content["annotations"]:
            item["category_id"] *= 10
        path.write_text(json.dumps(content))
    options = "--cfg-options", "optim_wrapper.optimizer.lr=0.01"
    return train(DETECTOR, root / "data", root / "run", "--max-iters", 30, *options), root / "data"


def write_masks(root, values, labelmap=None):
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        for index in range(3):
            choice = random.integers(len(values), size=(4, 5)).repeat(12, 0).repeat(14, 1)
            for name, pixels in (("images", np.uint8(100 * choice)), ("masks", values[choice])):
                (root / name / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(root / name / split / f"{index}.png")
    if labelmap:
        (root / "labelmap.txt").write_text(labelmap, encoding="utf-8")


def test_predict_coco_file_has_the_metrics_of_the_test_command(cli, detector):
    checkpoint, data = detector
    (annotation_path,) = data.rglob("*train*.json")
    ground_truth = COCO(annotation_path)
    cli("predict", checkpoint, data / "images/train", "--out", "out", "--batch-size", 4)
    cli("test", DETECTOR, checkpoint, "--data", data, "--split", "train", "--out", "scores.json")
    written = COCO("out/predictions.json")
    assert written.cats == {n: {"id": n, "name": c["name"]} for n, c in ground_truth.cats.items()}
    image_ids = {image["file_name"]: number for number, image in ground_truth.imgs.items()}
    actual = [
        item | {"image_id": image_ids[written.imgs[item["image_id"]]["file_name"]]}
        for item in written.anns.values()
    ]
    ground_truth.dataset.setdefault("info", {})
    scores = json.loads(Path("scores.json").read_text())
    for name in ("bbox", "segm"):
        reference = COCOeval(ground_truth, ground_truth.loadRes(actual), name)
        reference.evaluate(), reference.accumulate(), reference.summarize()
        assert reference.stats[0] == pytest.approx(scores[f"coco/{name}_mAP"], abs=1e-6)
    assert scores["coco/bbox_mAP"] > 0 and len(list(Path("out/overlays").iterdir())) == 6


@pytest.mark.parametrize(
    ("values", "labelmap"),
    [
        (np.uint8([0, 255]), None),
        (np.uint16([3, 40, 700]), None),
        (np.uint8([[0, 0, 0], [9, 80, 200]]), "空:0,0,0::\n길:9,80,200::\n"),
    ],
    ids=["binary", "16-bit", "colors"],
)
def test_predict_label_files_use_the_dataset_values(cli, tmp_path, values, labelmap):
    write_masks(tmp_path / "data", values, labelmap)
    checkpoint = train(SEGMENTER, "data", "run", "--max-iters", 2)
    cli("test", SEGMENTER, checkpoint, "--data", "data", "--out", "scores.json")
    cli("predict", checkpoint, "data/images/val", "--out", "out")
    actual, expected = (
        np.stack([np.atleast_3d(Image.open(f"{directory}/{n}.png")) for n in range(3)])
        for directory in ("out/labels", "data/masks/val")
    )
    assert set(np.unique(actual)) <= set(values.flat)
    accuracy = json.loads(Path("scores.json").read_text())["aAcc"]
    assert 100 * (actual == expected).all(-1).mean() == pytest.approx(accuracy, abs=0.006)


def test_predict_skips_bad_files_and_separates_equal_names(cli, detector, monkeypatch):
    image = Image.open(detector[1] / "images/train/0000.png")
    for name in ("a/x.png", "a/x.jpg", "b/x.png", "b/X.png"):
        Path(name).parent.mkdir(exist_ok=True)
        image.save(name)
    Path("a/cut.png").write_bytes(Path("a/x.png").read_bytes()[:200])
    Image.new("L", (200, 200)).save("b/huge.png")
    Image.new("L", (3000, 1)).save("b/line.png")
    monkeypatch.setattr(image_io, "MAX_PIXELS", 30_000)
    command = "predict", detector[0], "a", "b", "a/x.png", "--out", "a/out"
    message = cli(*command, status=2)
    assert "cut.png cannot be read" in message and "huge.png is over the limit" in message
    assert "line.png is 3000x1" in message
    assert len({str(path).lower() for path in Path("a/out/overlays").rglob("*.jpg")}) == 4
    listed = [image["file_name"] for image in COCO("a/out/predictions.json").imgs.values()]
    assert listed == ["a/x.jpg", "a/x.png", "b/X.png", "b/x.png"]
    assert "would be replaced" in cli(*command, status=2)
    cli(*command, "--overwrite", status=2)
    assert len(COCO("a/out/predictions.json").imgs) == 4


def test_predictor_treats_paths_pil_images_and_arrays_alike(detector):
    path = detector[1] / "images/train/0000.png"
    upright = Image.open(path)
    rotated, exif = upright.rotate(90, expand=True), Image.Exif()
    exif[274] = 6
    rotated.save("rotated.png", exif=exif)
    upright.save("upright.png")
    predictor = Predictor(detector[0])
    expected = predictor("upright.png").objects
    for result in predictor(
        [upright, np.asarray(upright), Image.open("rotated.png"), "rotated.png"]
    ):
        assert [o.box for o in result.objects] == [o.box for o in expected] != []
    assert expected[0].mask.array().shape == (64, 64) and expected[0].name in predictor.classes
    for bad, message in (
        (np.zeros((3, 64, 64), np.uint8), "64 bands"),
        (np.zeros((64, 64, 3)), "float64 values"),
        (torch.zeros(3, 64, 64), "got Tensor"),
    ):
        with pytest.raises(InputError, match=message):
            predictor(bad)


@pytest.mark.parametrize(
    "checkpoint", [SAVED_DETECTOR, SAVED_SEGMENTER], ids=lambda path: path.stem
)
def test_overlay_paints_exactly_the_predicted_pixels(checkpoint):
    image = np.random.default_rng(0).integers(256, size=(150, 210, 3), dtype=np.uint8)
    result = Predictor(checkpoint)(image)
    if result.labels is None:
        assert np.array_equal(result.draw(min_score=1), image)
        box, mask = (60, 50, 150, 120), np.ones((30, 40), bool)
        mask = Mask.from_crop(mask, image.shape[:2], 80, 70)
        result = replace(result, objects=[replace(result.objects[0], box=box, mask=mask)])
        overlay, color = np.asarray(result.draw(0)), np.array(get_label_color(0))
        assert (overlay[51:120, [60, 150]] == color).all()
        assert np.array_equal(overlay[121:], image[121:])
        expected = np.where(mask.array()[..., None], 0.55 * image + 0.45 * color, image)
        assert np.abs(overlay - expected)[52:119, 62:149].max() <= 2
    else:
        result = replace(result, classes=[f"c{n}" for n in range(len(result.classes))])
        colors = np.array([get_label_color(n) for n in range(len(result.classes))])
        errors = np.abs(np.asarray(result.draw()) - (0.55 * image + 0.45 * colors[result.labels]))
        # Each class has one caption of at most 20x15 pixels.
        assert (errors.max(2) > 1).sum() <= 300 * len(np.unique(result.labels))


def test_predict_requires_a_config_for_an_upstream_checkpoint(cli, detector):
    content = torch.load(detector[0])
    del content["meta"]["swin_dense"]
    torch.save(content, "upstream.pth")
    shutil.copy(detector[1] / "images/train/0000.png", "image.png")
    command = "predict", "upstream.pth", "image.png", "--out", "out"
    assert "--config CONFIG" in cli(*command, status=2)
    cli(*command, "--config", detector[0].with_name(DETECTOR.name))
    (expected, *_), (actual, *_) = (
        Predictor(detector[0])("image.png").objects,
        COCO("out/predictions.json").anns.values(),
    )
    assert actual["score"] == expected.score


def test_predictor_reads_classes_of_a_state_dict_from_the_config():
    config = load_config(str(SEGMENTER), {})
    torch.save(Workload(config).model.state_dict(), "bare.pth")
    output_labels = Predictor("bare.pth", SEGMENTER).trained.output_labels
    assert output_labels.classes[0] == "wall" and output_labels.values == list(range(1, 151))


@pytest.mark.parametrize(
    "change",
    [
        {"type": "planted.Model"},
        {"neck": {"type": "planted"}},
        {"neck": {"type": "FPN", "_scope_": "planted"}},
        {"neck": {"type": "mmdet.utils.collect_env"}},
        {"neck": {"type": "PatchEmbed", "conv_type": "planted"}},
        {"test_cfg": {"rpn": {"nms": {"type": "__import__('planted')"}}}},
        {"type": "KnowledgeDistillationSingleStageDetector", "teacher_config": "planted.py"},
        {"backbone": {"type": "PyramidBackbone", "network": "local-dir:planted"}},
    ],
    ids=str,
)
def test_predictor_rejects_a_stored_config_that_names_code(change, monkeypatch, tmp_path):
    Path("planted.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    content = torch.load(SAVED_DETECTOR)
    config = content["meta"]["swin_dense"]["config"]
    config["custom_imports"] = {"imports": ["planted"]}
    content["meta"]["cfg"] = "import planted"
    torch.save(content, "shared.pth")
    Predictor("shared.pth")
    config["model"].update(change)
    torch.save(content, "shared.pth")
    with pytest.raises(InputError, match="could run code"):
        Predictor("shared.pth")
    assert not Path("ran").exists() and "planted" not in sys.modules


def test_load_stored_config_accepts_every_packaged_config():
    for name in list_packaged_configs():
        config = load_config(name, {})
        clear_init_cfg(config)
        assert (
            load_stored_config(CheckpointMetadata(config.to_dict()), name, True).model.type
            == config.model.type
        )
    with pytest.raises(InputError):
        check_config_allowed({"default_scope": "os"}, "file")


def test_predictor_and_command_report_the_same_files_of_a_directory(cli, monkeypatch, tmp_path):
    Path("in/a.jpg").mkdir(parents=True)
    long_name = "é" * 125 + ".png"
    for name in ("a.png", "a.jpg/b.png", "c.gif", long_name):
        Image.new("RGB", (40, 30)).save(f"in/{name}")
    Path("in/broken.jpg").write_text("no image")
    os.mkfifo("in/pipe.bmp")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.warns(UserWarning, match=r"(?s)broken\.jpg cannot.*pipe\.bmp.*c\.gif has an"):
        results = Predictor(SAVED_DETECTOR)("~/in")
    message = cli("predict", SAVED_DETECTOR, "~/in", "absent.png", "--out", "out", status=2)
    assert all(name in message for name in ("broken.jpg", "c.gif", "pipe.bmp", "absent.png"))
    actual = [image["file_name"] for image in COCO("out/predictions.json").imgs.values()]
    assert actual == [str(Path(result.path).relative_to(tmp_path / "in")) for result in results]
    assert actual == ["a.jpg/b.png", "a.png", long_name]
    assert len([path for path in Path("out/overlays").rglob("*.jpg") if path.is_file()]) == 3


def test_predict_reports_an_unlistable_subdirectory_as_one_input(cli, monkeypatch):
    for name in ("in/a.png", "in/locked/b.png", "in/open/c.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (40, 30)).save(name)
    scandir = os.scandir

    # File modes do not restrict the root user.
    def deny_locked_directory(path):
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_locked_directory)
    message = cli("predict", SAVED_DETECTOR, "in", "--out", "out", status=2)
    assert message.count("locked cannot be listed: Permission denied") == 1
    actual = [image["file_name"] for image in COCO("out/predictions.json").imgs.values()]
    assert actual == ["a.png", "open/c.png"]
    assert "locked cannot be listed" in cli("check-data", "in", status=2)


def test_predictor_keeps_the_other_results_when_reading_or_the_model_fails():
    predictor = Predictor(SAVED_SEGMENTER, batch_size=4)
    images = [np.full((40, 40, 3), value, np.uint8) for value in (0, 7, 200)]
    expected, test_step = predictor(images), predictor.model.test_step

    def fail_on_sevens(batch):
        if any((image == 7).all() for image in batch["inputs"]):
            raise RuntimeError("out of memory")
        return test_step(batch)

    predictor.model.test_step = fail_on_sevens
    with pytest.raises(InputError, match=r"2 of 4 images failed.*\[1\].*out of memory") as raised:
        predictor([*images, "absent.png"])
    results = raised.value.results
    assert [isinstance(result, InputError) for result in results] == [False, True, False, True]
    assert all(np.array_equal(results[n].labels, expected[n].labels) for n in (0, 2))


def test_predictor_retries_after_releasing_graphs(monkeypatch):
    predictor, image = Predictor(SAVED_SEGMENTER), np.zeros((40, 40), np.uint8)
    expected, test_step, errors = (
        predictor(image),
        predictor.model.test_step,
        [torch.OutOfMemoryError()],
    )

    def fail_once(batch):
        if errors:
            raise errors.pop()
        return test_step(batch)

    predictor.model.test_step = fail_once
    monkeypatch.setattr(graphs, "has_graphs", lambda: True)
    monkeypatch.setattr(graphs, "_caches", [])
    assert np.array_equal(predictor(image).labels, expected.labels) and not errors
