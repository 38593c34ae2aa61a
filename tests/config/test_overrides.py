"""User settings are kept, and upstream settings work or are rejected before training."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmseg.models.losses import CrossEntropyLoss

from swin_dense import InputError, Predictor, evaluate, train
from swin_dense.config import overrides as overrides_module
from swin_dense.config.loading import list_packaged_configs, load_config
from swin_dense.config.overrides import UserOverrides
from swin_dense.config.runtime import set_precision
from swin_dense.config.schedule import ScheduleParameters, scale_schedule
from swin_dense.tasks import get_task
from tests.helpers import DETECTOR, HIGH_LR_OPTIONS, ROOT, SEGMENTER, read_state_dict, write_config

QUICK = dict(max_iters=2, image_size=(64, 64), seed=0)


def scale_config(base, *lines, max_iters=None, **overrides):
    config = load_config(write_config(base, *lines), overrides)
    scale_schedule(
        config,
        ScheduleParameters(
            200, 1, max_iters, True, True, UserOverrides.from_config(config, overrides)
        ),
    )
    return config


@pytest.mark.parametrize(
    "lines",
    [
        ["optim_wrapper = dict(optimizer=dict(lr=6e-5))", "train_cfg = {'max_iters': 160000}"],
        ["_base_.optim_wrapper.optimizer.lr = 6e-5", "_base_.train_cfg['max_iters'] = 160000"],
        [
            "a, b = _base_.optim_wrapper, _base_.train_cfg",
            "a.optimizer.lr, b.max_iters = 2e-5, 20000",
        ],
        ["_base_.optim_wrapper.optimizer.update(lr=6e-5)", "_base_.train_cfg.max_iters *= 1"],
        [
            "optimizer = _base_.optim_wrapper.optimizer",
            "optimizer.lr = 6e-5",
            "for loop in [_base_.train_cfg]: loop.update({'max_iters': 160000})",
        ],
        [
            "_base_.optim_wrapper.update(optimizer=dict(lr=6e-5))",
            "setattr(_base_.train_cfg, 'max_iters', 160000)",
        ],
    ],
)
def test_scale_schedule_keeps_assigned_learning_rate_and_length(lines):
    config, loaded = scale_config(SEGMENTER, *lines), Config.fromfile("own.py")
    assert config.optim_wrapper.optimizer.lr == loaded.optim_wrapper.optimizer.lr
    assert (
        config.train_cfg.max_iters == config.param_scheduler[-1].end == loaded.train_cfg.max_iters
    )
    assert "head_lr_mult" not in config


def test_scale_schedule_scales_only_inherited_values():
    config = scale_config(SEGMENTER, "train_cfg = dict(val_interval=7)")
    assert (config.train_cfg.max_iters, config.train_cfg.val_interval) == (13_000, 7)
    assert config.optim_wrapper.optimizer.lr == pytest.approx(6e-5 / 8**0.5)
    config = scale_config(DETECTOR, "train_cfg = dict(val_interval=2, val_begin=3)", max_iters=900)
    assert (config.train_cfg.val_interval, config.train_cfg.val_begin) == (200, 300)
    user_schedule = [dict(type="CosineAnnealingLR", T_max=12, eta_min=1e-6)]
    config = scale_config(DETECTOR, f"param_scheduler = {user_schedule}")
    assert config.param_scheduler == user_schedule and config.train_cfg.max_epochs == 12
    config = scale_config(
        DETECTOR, "train_cfg = dict(_delete_=True, by_epoch=False, max_iters=1200)"
    )
    assert config.param_scheduler[1].milestones == [800, 1100]


def test_packaged_configs_have_no_user_overrides():
    for name, path in list_packaged_configs().items():
        assert UserOverrides.from_config(Config({}, "#", str(path))) == UserOverrides(), name


@pytest.mark.parametrize("is_checkout", [False, True], ids=["copy", "edited in place"])
@pytest.mark.parametrize(
    ("old", "new", "learning_rate", "max_iters"),
    [
        ("\nmodel =", "\n# A comment.\nmodel  =", 4e-5 / 8**0.5, 13_000),
        ("decay_rate=0.95", "decay_rate=0.9", 4e-5 / 8**0.5, 13_000),
        ("lr=4e-5", "lr=5e-5", 5e-5, 13_000),
        ("\nmodel =", "\ntrain_cfg = dict(max_iters=900)\nmodel =", 4e-5 / 8**0.5, 900),
    ],
)
def test_edit_of_packaged_config_overrides_only_edited_key(
    old, new, learning_rate, max_iters, is_checkout, monkeypatch
):
    directory = Path(shutil.copytree(ROOT / "configs", "configs")).resolve()
    if is_checkout:
        monkeypatch.setattr(overrides_module, "PACKAGED_CONFIG_DIR", directory)
    path = directory / "upernet_swinv2_t_w16.py"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    config = load_config(str(path), {})
    user_overrides = UserOverrides.from_config(config)
    scale_schedule(config, ScheduleParameters(200, 1, None, True, True, user_overrides))
    assert config.optim_wrapper.optimizer.lr == pytest.approx(learning_rate)
    assert config.train_cfg.max_iters == config.param_scheduler[-1].end == max_iters


def test_scale_schedule_rejects_max_iters_with_epoch_hook():
    hook = "custom_hooks = [dict(type='PipelineSwitchHook', switch_epoch=9, switch_pipeline=[])]"
    with pytest.raises(InputError, match="PipelineSwitchHook acts at a given epoch"):
        scale_config(DETECTOR, hook, max_iters=50)


def test_user_class_list_orders_classes_or_is_rejected(shapes):
    def with_classes(*names):
        return write_config(
            DETECTOR, f"train_dataloader = dict(dataset=dict(metainfo=dict(classes={names})))"
        )

    run = train(with_classes("triangle", "disc", "square"), data=shapes, **QUICK)
    output_labels = Predictor(run.best).trained.output_labels
    assert (output_labels.classes, output_labels.category_ids) == (
        ["triangle", "disc", "square"],
        [3, 1, 2],
    )
    with pytest.raises(InputError, match=r"classes=\['disc', 'square'\], which does not fit"):
        train(with_classes("disc", "square"), data=shapes, work_dir="other", **QUICK)


@pytest.mark.parametrize(
    "setting", ["ignore_index=0", "loss_decode=dict(class_weight=[2.0] * 150)"]
)
def test_protect_user_overrides_rejects_setting_that_contradicts_data(setting, shapes):
    with pytest.raises(InputError, match="does not fit"):
        train(
            write_config(SEGMENTER, f"model = dict(decode_head=dict({setting}))"),
            data=shapes,
            **QUICK,
        )


def test_evaluate_keeps_split_and_metrics_of_saved_config(shapes):
    run = train(SEGMENTER, data=shapes, **QUICK)
    lines = (
        "test_dataloader = dict(dataset=dict(split='train'))",
        "test_evaluator = dict(iou_metrics=['mDice'])",
    )
    scores = evaluate(run.best, write_config(run.work_dir.resolve() / SEGMENTER.name, *lines))
    assert "mDice" in scores and scores["aAcc"] != run.metrics["aAcc"]
    assert scores["aAcc"] == evaluate(run.best, data=shapes, split="train")["aAcc"]


def test_set_precision_replaces_amp_wrapper():
    config = load_config(
        write_config(DETECTOR, "optim_wrapper = dict(type='AmpOptimWrapper', loss_scale=8)"), {}
    )
    set_precision(config, False)
    assert config.optim_wrapper.type == "OptimWrapper" and "loss_scale" not in config.optim_wrapper


@pytest.mark.parametrize(
    "arguments", ["--seed 1 --seed=2", "--amp --no-amp", "--cfg-options a=1 --cfg-options a=2"]
)
def test_cli_rejects_repeated_flag(arguments, cli):
    output = cli("train", DETECTOR, *arguments.split(), status=2)
    assert "more than once" in output or "twice" in output


MOSAIC = """train_dataloader = dict(batch_sampler=None, dataset=dict(
    _delete_=True, type='MultiImageMixDataset',
    dataset=dict(type='CocoDataset', pipeline=_base_.train_pipeline[:2]),
    pipeline=[dict(type='Mosaic', img_scale=(640, 640)),
              dict(type='RandomAffine', border=(-320, -320)), dict(type='PackDetInputs')]))"""


def test_set_image_size_scales_whole_pipeline_or_raises(shapes):
    config = load_config(write_config(DETECTOR, MOSAIC), {})
    get_task(config).set_image_size(config, 200, 200)
    mosaic, affine, _ = config.train_dataloader.dataset.pipeline
    assert (mosaic.img_scale, affine.border) == ((160, 160), (-80, -80))
    affine.canvas_size = (640, 640)
    with pytest.raises(InputError, match="RandomAffine's canvas_size"):
        get_task(config).set_image_size(config, 200, 200)
    with pytest.raises(InputError, match="not their masks"):
        train("own.py", data=shapes, **QUICK)


def test_empty_label_hook_stops_run_without_objects(shapes):
    steps = "_base_.train_pipeline"
    drop = "dict(type='FilterAnnotations', min_gt_bbox_wh=(60, 60), keep_empty=False)"
    line = f"train_dataloader = dict(dataset=dict(pipeline=[*{steps}[:-1], {drop}, {steps}[-1]]))"
    with pytest.raises(InputError, match="No batch in 4 steps held a label"):
        train(write_config(DETECTOR, line), data=shapes, **QUICK | {"max_iters": 4})


@pytest.mark.parametrize(
    "lines",
    [
        "default_hooks = dict(checkpoint=dict(save_param_scheduler=True, out_dir=None))",
        "train_cfg = dict(dynamic_intervals=[(2, 1)])",
        "train_cfg = dict(_delete_=True, by_epoch=True, max_epochs=2)\n"
        "train_dataloader = dict(batch_size=6, sampler=dict(type='DefaultSampler'))",
    ],
    ids=[
        "checkpoint hook",
        "changing interval",
        "last batch of one",
    ],
)
def test_upstream_settings_work_in_train_evaluate_and_predict(lines, shapes):
    config, length = write_config(SEGMENTER, lines), None if "by_epoch" in lines else 4
    run = train(config, data=shapes, **QUICK | {"max_iters": length, "image_size": (64, 80)})
    assert evaluate(run.best, config, data=shapes) == run.metrics and run.metrics["mIoU"] > 0
    assert Predictor(run.best)(shapes / "images/val/0000.png").labels.shape == (64, 64)


def test_one_channel_head_gives_same_metrics_with_tiles_and_tta(own_shapes, cli):
    from tests.helpers.datasets import edit_masks

    edit_masks(own_shapes, lambda labels: labels > 0)
    (own_shapes / "classes.txt").write_text("background\nshape")
    head = "dict(out_channels=1, loss_decode=dict(use_sigmoid=True))"
    config = write_config(
        SEGMENTER,
        f"model = dict(decode_head={head}, auxiliary_head={head})",
        # Only the unflipped image at its own scale, so that TTA must change nothing.
        "resizes, flips, *_ = _base_.tta_pipeline[1].transforms",
        "resizes[:], flips[:] = [dict(resizes[0], scale_factor=1.0)], flips[:1]",
    )
    options = QUICK | {"max_iters": 20, "cfg_options": HIGH_LR_OPTIONS}
    run = train(config, data=own_shapes, show_dir="seen", **options)
    assert evaluate(run.best, config, data=own_shapes) == run.metrics
    tiled = evaluate(run.best, data=own_shapes, tile=64)
    assert tiled["aAcc"] == pytest.approx(run.metrics["aAcc"], abs=5)
    assert evaluate(run.best, data=own_shapes, tta=True) == run.metrics
    # Predicting one class everywhere would give exactly 50.
    assert run.metrics["mAcc"] > 50
    cli("predict", run.best, own_shapes / "images/val", "--out", "out")


def test_ema_hook_saves_and_evaluates_averaged_weights(shapes):
    config = write_config(SEGMENTER, "custom_hooks = [dict(type='EMAHook', momentum=0.3)]")
    options = QUICK | dict(
        data=shapes, max_iters=3, checkpoint_every=1, cfg_options=HIGH_LR_OPTIONS
    )
    train(SEGMENTER, work_dir="plain", **options)
    run = train(config, **options)
    key = "decode_head.conv_seg.weight"
    first, second, third = (read_state_dict(f"plain/iter_{step}.pth")[key] for step in (1, 2, 3))
    expected = first.lerp(second, 0.3).lerp(third, 0.3)
    assert (expected - third).abs().max() > 1e-3
    for path in (run.best, run.last):
        torch.testing.assert_close(read_state_dict(path)[key], expected)
        assert evaluate(path, config, data=shapes) == run.metrics


@pytest.mark.parametrize("label", [0, 2])
def test_class_weight_selects_learned_class(label, shapes):
    weights = [1.0 if index == label else 1e-4 for index in range(4)]
    head = f"dict(loss_decode=dict(class_weight={weights}))"
    config = write_config(SEGMENTER, f"model = dict(decode_head={head})")
    run = train(config, data=shapes, cfg_options=HIGH_LR_OPTIONS, **QUICK | {"max_iters": 20})
    assert (Predictor(run.best)(shapes / "images/val/0000.png").labels == label).mean() > 0.9


@pytest.mark.parametrize(
    ("base", "key", "length", "expected"),
    [
        (SEGMENTER, "decode_head.loss_decode", 3, 4),
        (SEGMENTER, "auxiliary_head.loss_decode", 5, 4),
        (DETECTOR, "roi_head.bbox_head.loss_cls", 3, 4),
        ("mask2former_semantic_swin_t", "decode_head.loss_cls", 4, 5),
        ("mask2former_swin_t", "panoptic_head.loss_cls", 3, 4),
    ],
)
def test_train_rejects_class_weight_of_wrong_length(base, key, length, expected, shapes):
    options = {f"model.{key}.class_weight": [2.0] * length}
    with pytest.raises(InputError, match=f"class_weight .* {length} entries, expected {expected}"):
        train(base, data=shapes, pretrained="none", cfg_options=options, **QUICK)


def test_weighted_cross_entropy_matches_pytorch():
    logits, labels = torch.randn(2, 3, 4, 5), torch.tensor([0, 1, 2, 255]).repeat(10).view(2, 4, 5)
    weights = [0.2, 1.0, 3.0]
    actual = CrossEntropyLoss(class_weight=weights, avg_non_ignore=True)(
        logits, labels, ignore_index=255
    )
    expected = torch.nn.functional.cross_entropy(
        logits, labels, torch.tensor(weights), ignore_index=255
    )
    torch.testing.assert_close(actual, expected)


def test_early_stopping_monitors_validation_loss_and_saves(shapes):
    stopping = (
        "dict(type='EarlyStoppingHook', monitor='loss', rule='less', min_delta=99, patience=2)"
    )
    config = write_config(
        SEGMENTER, f"custom_hooks = [{stopping}]", "train_cfg = dict(val_interval=2)"
    )
    run = train(config, data=shapes, **QUICK | {"max_iters": 50})
    rows = map(json.loads, (run.work_dir / "history.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if "val" in row] == [
        2,
        4,
        6,
    ] and run.last.name == "iter_6.pth"
    assert evaluate(run.best, config, data=shapes) == run.metrics and Path(run.last).is_file()
