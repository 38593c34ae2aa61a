import copy
import random

import pytest
import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import PARAM_SCHEDULERS

from swin_dense.config.loading import load_config
from swin_dense.config.overrides import UserOverrides
from swin_dense.config.schedule import ScheduleParameters, scale_schedule
from swin_dense.tasks import get_task

RECIPES = {name: load_config(f"{name}_swin_t", {}) for name in ("mask_rcnn", "upernet")}


def scale_config(name, batch, accumulation=1, processes=1, images=20_210, **parameters):
    config = copy.deepcopy(RECIPES[name])
    config.train_dataloader.batch_size = batch
    config.optim_wrapper.accumulative_counts = accumulation
    scale_schedule(config, ScheduleParameters(images, processes, **parameters))
    return config


def compute_learning_rates(config, steps, epoch_length=None):
    parameters = [torch.nn.Parameter(torch.zeros(1))]
    wrapper = OptimWrapper(torch.optim.SGD(parameters, lr=config.optim_wrapper.optimizer.lr))
    schedulers = [
        PARAM_SCHEDULERS.build(dict(section, optimizer=wrapper))
        for section in config.param_scheduler
    ]
    actual = []
    for step in range(1, steps + 1):
        actual.append(wrapper.get_lr()["lr"][0])
        wrapper.step()
        for scheduler in schedulers:
            if not scheduler.by_epoch or step % epoch_length == 0:
                scheduler.step()
    return actual


def test_scale_schedule_keeps_recipe_at_recipe_batch_size():
    for shape in [(2, 1, 8), (2, 8, 1), (4, 2, 2)]:
        segmenter = scale_config("upernet", *shape, has_custom_data=True)
        for key in ("param_scheduler", "train_cfg"):
            assert str(segmenter[key]).count("160000") == 1
        assert segmenter.param_scheduler == RECIPES["upernet"].param_scheduler
        assert segmenter.optim_wrapper.optimizer.lr == 6e-5 and "head_lr_mult" not in segmenter
    detector = scale_config("mask_rcnn", 2, 8, images=16_000, has_custom_data=True)
    assert detector.train_cfg.max_epochs == 12
    assert compute_learning_rates(detector, 12_000) == compute_learning_rates(
        RECIPES["mask_rcnn"], 12_000, epoch_length=1000
    )


def test_scale_schedule_keeps_image_count_and_scales_learning_rate():
    config = scale_config("upernet", 4)
    assert config.optim_wrapper.optimizer.lr == pytest.approx(3e-5)
    assert [(section.begin, section.end) for section in config.param_scheduler] == [
        (0, 6000),
        (6000, 640_000),
    ]
    again = copy.deepcopy(config)
    scale_schedule(again, ScheduleParameters(20_210, 1))
    assert again.to_dict() == config.to_dict()


def test_scale_schedule_is_linear_for_sgd_and_keeps_user_rate():
    config = copy.deepcopy(RECIPES["mask_rcnn"])
    config.optim_wrapper.optimizer = dict(type="SGD", lr=0.02)
    scale_schedule(config, ScheduleParameters(1000, 1))
    assert config.optim_wrapper.optimizer.lr == 0.0025 and "head_lr_mult" not in config
    given = scale_config(
        "mask_rcnn",
        2,
        max_iters=10,
        user_overrides=UserOverrides(frozenset(["optim_wrapper.optimizer.lr"])),
    )
    assert given.optim_wrapper.optimizer.lr == 1e-4 and "head_lr_mult" not in given


@pytest.mark.parametrize(
    ("name", "images", "steps"), [("mask_rcnn", 14, 500), ("upernet", 20, 1300)]
)
def test_scale_schedule_bounds_length_for_small_dataset(name, images, steps):
    config = scale_config(name, 2, images=images, has_custom_data=True)
    assert (config.train_cfg.max_iters, config.param_scheduler[0].end) == (steps, steps // 10)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(
    ("steps", "val_sample_count", "expected"),
    [(3, 4, 3), (20, 4, 5), (120, 4, 24), (120, 80, 40), (20, 5000, 20), (600, 4, 100)],
)
def test_scale_schedule_bounds_val_interval_of_short_run(name, steps, val_sample_count, expected):
    config = scale_config(name, 2, max_iters=steps, val_sample_count=val_sample_count)
    assert config.train_cfg.val_interval == expected


@pytest.mark.parametrize("seed", range(20))
def test_scale_schedule_warms_up_and_decays_for_any_max_iters(seed):
    generator = random.Random(seed)
    steps = generator.choice([1, 2, 3, 5, 20, generator.randint(30, 900)])
    config = scale_config(
        generator.choice(list(RECIPES)),
        generator.randint(1, 32),
        images=generator.randint(1, 9999),
        max_iters=steps,
    )
    actual, rate = compute_learning_rates(config, steps), config.optim_wrapper.optimizer.lr
    assert config.train_cfg.max_iters == steps
    assert max(actual) == pytest.approx(rate)
    if steps >= 20:
        assert actual[0] < rate / 100 and actual[-1] < rate / 50
        assert actual[round(steps / 10)] == pytest.approx(rate)


def test_set_image_size_sets_detection_box_and_segmentation_crop():
    detector, segmenter = copy.deepcopy(list(RECIPES.values()))
    for config, size in ((detector, (416, 320)), (segmenter, (256, 384))):
        get_task(config).set_image_size(config, *size)
    for name in ("train", "val", "test"):
        for config, scale in ((detector, (416, 320)), (segmenter, (1024, 256))):
            steps = config[f"{name}_dataloader"].dataset.pipeline
            assert [step.scale for step in steps if "scale" in step] == [scale]
    assert segmenter.train_dataloader.dataset.pipeline[3].crop_size == (256, 384)
    assert segmenter.model.data_preprocessor.size == (256, 384)
