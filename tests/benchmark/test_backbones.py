"""`benchmark --backbones`: what follows the backbone, and what stays."""

import pytest
import torch
from mmengine.optim import DefaultOptimWrapperConstructor

from swin_dense.benchmark.backbones import BASELINE_CONFIGS, BackboneSwap
from swin_dense.benchmark.workload import Workload
from swin_dense.config.initial_weights import build_backbone_without_weights
from swin_dense.config.loading import load_config
from swin_dense.errors import InputError
from swin_dense.utils.containers import flatten_config
from tests.helpers import DETECTOR, mark_slow


def swap_backbone(source, argument, cfg_options=None):
    swap = BackboneSwap(load_config(str(source), cfg_options or {}), cfg_options or {}, (64, 96))
    return load_config(str(source), swap.create_overrides(argument))


def get_parameter_settings(config):
    """Return the learning rate and weight decay that mmengine gives each backbone parameter."""
    model = torch.nn.Module()
    model.backbone = build_backbone_without_weights(config, config.model.backbone)
    wrapper = {"type": "OptimWrapper", "optimizer": config.optim_wrapper.optimizer}
    constructor = DefaultOptimWrapperConstructor(wrapper, config.optim_wrapper.paramwise_cfg)
    names = {parameter: name for name, parameter in model.backbone.named_parameters()}
    groups = constructor(model).optimizer.param_groups
    return {names[p]: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}


def get_other_settings(config):
    excluded = "model.backbone.", "optim_wrapper.paramwise_cfg."
    keys = "model", "optim_wrapper", "param_scheduler", "train_cfg", "train_dataloader"
    values = flatten_config({key: config[key] for key in keys})
    return {key: value for key, value in values.items() if not key.startswith(excluded)}


@pytest.mark.parametrize(
    ("source", "name", "expected_source"),
    [
        ("upernet_swin_t", "swinv2_t", "upernet_swinv2_t"),
        mark_slow("mask_rcnn_r50_adamw", "swin_t", "mask_rcnn_swin_t"),
        mark_slow("dino_swin_t", "swinv2_t", "dino_swinv2_t"),
        mark_slow("mask2former_swin_t", "swinv2_t", "mask2former_swinv2_t"),
        mark_slow("upernet_swin_t", "swin_b", "upernet_swin_b"),
    ],
)
def test_swap_reproduces_packaged_config(source, name, expected_source):
    actual, expected = swap_backbone(source, name), load_config(expected_source, {})
    assert get_other_settings(actual) == get_other_settings(expected)
    assert actual.model.backbone.init_cfg == expected.model.backbone.init_cfg
    assert get_parameter_settings(actual) == get_parameter_settings(expected)


def test_swap_adapts_normalization_and_decay_to_timm_network():
    config = swap_backbone("mask2former_swin_t", "test_resnet")
    changes = get_other_settings(config).items()
    original = get_other_settings(load_config("mask2former_swin_t", {}))
    assert {key: value for key, value in changes if original[key] != value} == {
        "model.panoptic_head.in_channels": [32, 48, 192, 96],
        "model.data_preprocessor.mean": [127.5] * 3,
        "model.data_preprocessor.std": [127.5] * 3,
    }
    settings = get_parameter_settings(config)
    assert settings["network.bn1.weight"] == pytest.approx((1e-5, 0))
    assert settings["network.layer1.0.conv1.weight"] == pytest.approx((1e-5, 0.05))
    backbone = build_backbone_without_weights(config, config.model.backbone).train()
    assert backbone.network.training and not backbone.network.bn1.training


@pytest.mark.parametrize(
    ("argument", "cfg_options", "expected"),
    [
        ("resnet50", {}, (1, True, True)),
        mark_slow("resnet50", {"model.backbone.frozen_stages": -1}, (-1, True, True)),
        mark_slow("resnet50=none", {}, (-1, False, False)),
        mark_slow("resnet50", {"model.backbone.init_cfg": None}, (-1, False, False)),
    ],
)
def test_swap_freezes_resnet_only_if_pretrained(argument, cfg_options, expected):
    backbone = swap_backbone("mask_rcnn_swin_t", argument, cfg_options).model.backbone
    assert (backbone.frozen_stages, backbone.norm_eval, "init_cfg" in backbone) == expected


@pytest.mark.parametrize(
    ("cfg_options", "message"),
    [
        ({"model.backbone.frozen_stages": 2}, "frozen_stages=2, which test_resnet lacks"),
        ({"model.backbone.window_size": 5}, "conflicts with --backbones"),
        ({"optim_wrapper.paramwise_cfg.decay_rate": 0.9}, "learning rates by backbone layer"),
        ({"load_from": "a.pth"}, "fits one backbone only"),
    ],
)
def test_swap_rejects_settings_that_cannot_follow(cfg_options, message):
    with pytest.raises(InputError, match=message):
        swap_backbone(DETECTOR, "test_resnet", cfg_options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "name"),
    [
        *((DETECTOR, name) for name in BASELINE_CONFIGS if not name.startswith(("r5", "r1"))),
        ("cascade_mask_rcnn_swin_t_3x", "test_convnext"),
        (DETECTOR, "test_maxvit"),
        ("retinanet_r50", "swinv2_t"),
        ("retinanet_swin_t", "resnet50"),
        ("dino_swin_t", "test_vit"),
        ("mask2former_swin_t", "test_resnet"),
        ("mask2former_semantic_swin_t", "test_convnext"),
        ("semantic_fpn_swin_t", "test_efficientnet"),
        ("upernet_r50", "test_convnext"),
        ("upernet_vit_b", "test_resnet"),
    ],
)
def test_swapped_model_trains(source, name):
    workload = Workload(swap_backbone(source, name))
    gradients = []
    trainable = [p for p in workload.model.backbone.parameters() if p.requires_grad]
    for parameter in trainable:
        parameter.register_hook(lambda gradient: gradients.append(bool(gradient.any())))
    losses = workload.train(workload.make_batch((64, 96), 2, objects=2))
    assert losses["loss"].isfinite() and any(gradients) and len(gradients) == len(trainable)
