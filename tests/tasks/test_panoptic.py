"""Panoptic models through train, test and predict."""

import json
from pathlib import Path

import mmdet
import numpy as np
import pytest
import torch
from hotcoco.panoptic import pq_compute
from mmdet.datasets import CocoPanopticDataset
from mmengine import Config

import swin_dense
from swin_dense.benchmark.workload import Workload
from swin_dense.config.loading import load_config
from swin_dense.heads import use_upstream_modules
from swin_dense.utils.containers import flatten_config, iter_dicts
from swin_dense.weights.model_zoo import PUBLISHED_MODELS
from tests.helpers import HIGH_LR_OPTIONS, edit_json, read_log, read_state_dict, write_config
from tests.helpers.models import MINIMAL_BACKBONE
from tests.helpers.panoptic import (
    CATEGORIES,
    PANOPTIC_MODEL,
    assert_same_quality,
    write_panoptic_dataset,
)

MMDET_CONFIGS = Path(mmdet.__file__).with_name(".mim") / "configs"
QUICK = dict(image_size=(64, 96), seed=0)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_panoptic_dataset(tmp_path_factory.mktemp("panoptic"))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    options = dict(work_dir=tmp_path_factory.mktemp("run"), max_iters=12, val_every=12, **QUICK)
    return swin_dense.train(PANOPTIC_MODEL, data=data, cfg_options=HIGH_LR_OPTIONS, **options)


def test_predicted_files_have_the_quality_that_test_reports(run, data, cli):
    metrics = swin_dense.evaluate(run.best, data=data, show_dir="shown")
    assert metrics == run.metrics and metrics["coco_panoptic/PQ"] > 0
    assert len(list(Path("shown").iterdir())) == 3
    cli("predict", run.best, data / "val2017", "--out", "out")

    def renumber_images(content):
        assert sorted(content["categories"], key=lambda item: item["id"]) == CATEGORIES
        for annotation in content["annotations"]:
            annotation["image_id"] += 4

    edit_json(Path("out/predictions.json"), renumber_images)
    truth = data / "annotations/panoptic_val2017.json"
    assert_same_quality(metrics, pq_compute(truth, "out/predictions.json", None, "out/labels"))
    assert "not a panoptic dataset" in cli("check-data", "out", "--task", "panoptic", status=2)


def test_predictor_returns_disjoint_segments_with_their_labels(run, data):
    result = swin_dense.Predictor(run.best)(data / "val2017/v0.jpg")
    labels = np.full((56, 72), 255)
    for segment in result.segments:
        assert (labels[segment.mask.array()] == 255).all()
        assert segment.is_thing == (segment.name in ("ball", "box"))
        labels[segment.mask.array()] = segment.label
    assert result.segments and np.array_equal(result.labels, labels)
    assert result.draw().size == (72, 56)


def test_unsupported_uses_are_rejected(run, data, shapes, cli, command):
    assert "--tile does not" in cli(
        "predict", run.best, data / "val2017", "--out", "o", "--tile", 64, status=2
    )
    assert "not a panoptic dataset" in cli(*command(PANOPTIC_MODEL, data=shapes), status=2)
    assert "--tile does not" in cli(*command(PANOPTIC_MODEL, "--tile", 64, data=data), status=2)
    two_stage = MMDET_CONFIGS / "panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco.py"
    assert "two-stage panoptic" in cli(*command(two_stage), status=2)
    categories = [CATEGORIES[0] | dict(isthing=1), *CATEGORIES[1:]]
    other = write_panoptic_dataset(Path("other"), 1, 1, (50, 70), categories)
    assert "whether sky is a thing" in cli("test", run.best, "--data", other, status=2)


@pytest.mark.slow
def test_export_takes_only_the_backbone(run, cli):
    assert "--backbone-only" in cli("export", run.best, "--out", "model.onnx", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("is_thing", [0, 1])
def test_fine_tuning_on_only_things_or_only_stuff_keeps_class_rows(is_thing, run):
    categories = [item | dict(isthing=is_thing) for item in CATEGORIES]
    other = write_panoptic_dataset(Path("other"), size=(50, 70), categories=categories)
    options = dict(data=other, max_iters=1, cfg_options={"optim_wrapper.optimizer.lr": 0}, **QUICK)
    tuned = swin_dense.train(PANOPTIC_MODEL, load_from=run.best, **options)
    old, new = (read_state_dict(r.best)["panoptic_head.cls_embed.weight"] for r in (run, tuned))
    assert torch.equal(new, old[[2, 0, 1, 3, 4]])
    assert {"coco_panoptic/PQ_st", "coco_panoptic/PQ_th"} & set(tuned.metrics) == {
        "coco_panoptic/PQ_th" if is_thing else "coco_panoptic/PQ_st"
    }
    assert swin_dense.evaluate(tuned.best, PANOPTIC_MODEL, data=other) == tuned.metrics


def write_upstream_config(name):
    """Return a config that inherits mmdet's `name`, with a small model."""
    head = dict(in_channels=[4, 8, 16, 32], num_queries=10, transformer_decoder=dict(num_layers=1))
    if "mask2former" in name:
        head["pixel_decoder"] = dict(encoder=dict(num_layers=1))
    backbone = dict(MINIMAL_BACKBONE, type="SwinBackbone", init_cfg=None)
    return write_config(
        f"mmdet::{name}",
        "custom_imports = dict(imports=['swin_dense'])",
        f"model = {dict(backbone=backbone, panoptic_head=head)}",
        "train_dataloader = val_dataloader = dict(num_workers=0, persistent_workers=False)",
    )


@pytest.mark.slow
@pytest.mark.parametrize("has_data_flag", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco-panoptic.py",
        "maskformer/maskformer_swin-l-p4-w12_64xb1-ms-300e_coco.py",
    ],
)
def test_upstream_configs_train_test_and_predict(name, has_data_flag, cli):
    categories = [
        dict(id=label + 1, name=name, isthing=int(label < 80))
        for label, name in enumerate(CocoPanopticDataset.METAINFO["classes"])
    ]
    categories[0], categories[119] = categories[119], categories[0]
    root = write_panoptic_dataset(Path("data/coco"), categories=categories)
    content = json.loads((root / "annotations/panoptic_val2017.json").read_text())
    polygon = dict(bbox=[1, 1, 9, 9], area=40, segmentation=[[1, 1, 10, 1, 10, 10]], iscrowd=0)
    content.update(
        categories=content["categories"][:80],
        annotations=[dict(id=1, image_id=5, category_id=2, **polygon)],
    )
    (root / "annotations/instances_val2017.json").write_text(json.dumps(content))
    config, flags = write_upstream_config(name), dict(data=root) if has_data_flag else {}
    run = swin_dense.train(config, work_dir="run", max_iters=2, **flags, **QUICK)
    assert "The best coco_panoptic/PQ" in read_log("run")
    assert ("coco/segm_mAP" in run.metrics) == ("mask2former" in name and not has_data_flag)
    assert swin_dense.evaluate(run.best, config, show_dir="shown", **flags) == run.metrics
    assert "coco_panoptic/PQ" in swin_dense.evaluate(run.best, data=root)
    # Another tool's checkpoint has neither a config nor category ids.
    classes = CocoPanopticDataset.METAINFO["classes"]
    torch.save(dict(state_dict=read_state_dict(run.best), meta=dict(CLASSES=classes)), "other.pth")
    edit = ("--config", config) if has_data_flag else ()
    cli(
        "predict", "other.pth" if edit else run.best, root / "val2017/v0.jpg", "--out", "out", *edit
    )
    written = json.loads(Path("out/predictions.json").read_text())["categories"]
    assert written[79:81] == [
        dict(id=90, name="toothbrush", isthing=1),
        dict(id=92, name="banner", isthing=0),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("size", ["t", "s", "b", "b_22k", "l"])
def test_packaged_panoptic_config_equals_upstream_recipe(size):
    name = f"mask2former_panoptic_swin_{size}"
    path = MMDET_CONFIGS / "mask2former" / f"{PUBLISHED_MODELS[name].file.split('/')[2]}.py"
    packaged, upstream = load_config(name, {}).to_dict(), Config.fromfile(path).to_dict()
    use_upstream_modules(packaged["model"])
    packaged["model"]["panoptic_head"]["pixel_decoder"]["type"] = "MSDeformAttnPixelDecoder"
    for section in iter_dicts(packaged):
        section.pop("_scope_", None)
    backbones = [config["model"].pop("backbone") for config in (packaged, upstream)]
    sources = [options.pop("init_cfg")["checkpoint"] for options in backbones]
    assert ("22k" in sources[0]) == ("22k" in sources[1])
    with torch.device("meta"):
        modules = [
            swin_dense.SwinBackbone(**{k: v for k, v in b.items() if k != "type"})
            for b in backbones
        ]
    assert repr(modules[0]) == repr(modules[1])
    assert (
        len({(m.spec.window_size, m.spec.drop_path_rate, tuple(m.spec.num_heads)) for m in modules})
        == 1
    )
    del upstream["pretrained"]
    assert flatten_config({key: packaged[key] for key in upstream}) == flatten_config(upstream)


def test_benchmark_batch_trains_things_and_stuff():
    workload = Workload(
        load_config(str(PANOPTIC_MODEL), {"model.data_preprocessor.batch_augments": None})
    )
    batch = workload.make_batch((64, 64), 1, objects=2)
    sample = batch["data_samples"][0]
    [targets] = workload.model.panoptic_head.preprocess_gt(
        [sample.gt_instances], [sample.gt_sem_seg]
    )
    assert (targets.labels < 80).sum() == 2 < len(targets)
    assert workload.train(batch)["loss"].isfinite()
