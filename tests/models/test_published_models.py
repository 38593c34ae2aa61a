"""Every packaged config's model, and the adapters for other libraries' backbones."""

import functools
import math
import re
import runpy

import pytest
import timm
import torch
from mmengine.registry import MODELS, init_default_scope

from swin_dense import InputError, PyramidBackbone, load_weights
from swin_dense.benchmark.workload import Workload
from swin_dense.config import checks, initial_weights
from swin_dense.config.loading import list_packaged_configs, load_config
from swin_dense.models.resnet import ResNet
from swin_dense.utils.containers import iter_dicts
from tests.helpers import ROOT, assert_all_close, randomize_module

PUBLISHED = runpy.run_path(ROOT / "benchmarks/published.py")["PUBLISHED"]
PVT = dict(type="mmdet.PyramidVisionTransformer", num_layers=[1, 1, 1, 1], embed_dims=8)
NETWORKS = [
    "pit_ti_224",
    "pvt_v2_b0",
    "test_vit",
    "test_resnet",
    "test_convnext",
    "resnetv2_50x1_bit",
]


@pytest.mark.parametrize("name", [name for name in list_packaged_configs() if "erwin" not in name])
def test_parameter_count_matches_publication_and_model_zoo_page(name, monkeypatch):
    # Drop rates are read out of a tensor, which the meta device cannot do.
    monkeypatch.setattr(torch, "linspace", functools.partial(torch.linspace, device="cpu"))
    config = load_config(name, {})
    source = config.model.backbone.init_cfg.checkpoint
    if source.startswith("timm/"):
        assert timm.get_pretrained_cfg(source.removeprefix("timm/")).hf_hub_id == source
    initial_weights.clear_init_cfg(config)
    init_default_scope(config.default_scope)
    with torch.device("meta"):
        count = sum(p.numel() for p in MODELS.build(config.model).parameters())
    assert name not in PUBLISHED or count == PUBLISHED[name].parameters
    page = (ROOT / "docs/model-zoo.md").read_text()
    line = re.search(rf"\| `{name}` \| [`\[].*", page)[0].split(" | ")
    assert source in line[1] and line[2] == f"{count:,}"
    assert not line[4] or int(line[3]) == pytest.approx(int(line[4]), rel=0.03)


@pytest.mark.parametrize(
    "name", ["cascade_mask_rcnn_r50_3x", "retinanet_pit_s", "semantic_fpn_swin_t", "upernet_deit_s"]
)
def test_model_trains_all_parameters_and_predicts(name):
    config = load_config(name, {})
    for sub_config in iter_dicts(config.model):
        sub_config.update({key: 8 for key in ("num", "max_per_img") if key in sub_config})
    workload = Workload(config)
    workload.optimizer.update_params = lambda loss: loss.backward()
    assert workload.train(workload.make_batch((70, 100), 2, objects=2))["loss"].isfinite()
    assert all(p.grad is not None for p in workload.model.parameters() if p.requires_grad)
    assert len(workload.infer(workload.make_batch((45, 67), 1))) == 1


def test_cascade_config_matches_published_stages():
    model = load_config("cascade_mask_rcnn_swin_t_3x", {}).model
    assert [stage.assigner.pos_iou_thr for stage in model.train_cfg.rcnn] == [0.5, 0.6, 0.7]
    assert [head.loss_bbox.type for head in model.roi_head.bbox_head] == ["GIoULoss"] * 3


@pytest.mark.parametrize("network", [*NETWORKS, PVT, "swin_tiny_patch4_window7_224"], ids=str)
@torch.no_grad()
def test_pyramid_backbone_accepts_any_size(network):
    backbone = PyramidBackbone(network).eval()
    for height, width in ((1, 9), (70, 131), (64, 96)):
        maps = backbone(torch.randn(2, 3, height, width))
        assert [level.shape[1:] for level in maps] == [
            (channels, math.ceil(height / stride), math.ceil(width / stride))
            for channels, stride in zip(backbone.out_channels, (4, 8, 16, 32), strict=True)
        ]


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_pyramid_backbone_loads_timm_weights_strictly(name):
    source = randomize_module(timm.create_model(name))
    weights = source.state_dict()
    native = timm.create_model(name, features_only=True).feature_info.reduction()[-3:]
    backbone = PyramidBackbone(name, strides=native, pretrained=weights).eval()
    images = torch.randn(1, *source.pretrained_cfg["input_size"])
    # PiT's stem is padded here, so that its maps have whole strides.
    actual = (backbone.network if name.startswith("pit") else backbone)(images)
    expected = source.forward_intermediates(images, intermediates_only=True)
    assert_all_close(actual, expected[1::2] if "vit" in name else expected[-3:])
    with pytest.raises(InputError, match="Cannot load the state dict into timm's"):
        load_weights(backbone, {k: v for k, v in weights.items() if not k.endswith(".bias")})


def test_pvt_loads_strictly_from_a_whole_detector():
    source = randomize_module(PyramidBackbone(PVT))
    weights = {f"backbone.{key}": value for key, value in source.network.state_dict().items()}
    images = torch.randn(1, 3, 64, 64)
    assert_all_close(PyramidBackbone(PVT, pretrained=weights).eval()(images), source(images))
    weights.popitem()
    with pytest.raises(InputError, match="would stay random"):
        PyramidBackbone(PVT, pretrained=weights)


@pytest.mark.parametrize(("name", "deep"), [("resnet50", False), ("resnet50c", True)])
@torch.no_grad()
def test_resnet_rejects_weights_with_other_stem(name, deep):
    source = randomize_module(timm.create_model(name))
    torch.save(source.state_dict(), "weights.pth")
    options = dict(depth=50, init_cfg=dict(type="Pretrained", checkpoint="weights.pth"))
    backbone = ResNet(**options, deep_stem=deep)
    backbone.init_weights()
    backbone.eval()
    images = torch.randn(1, 3, 64, 64)
    assert_all_close(backbone(images)[-1:], [source.forward_features(images)])
    with pytest.raises(InputError, match="would stay random"):
        ResNet(**options, deep_stem=not deep).init_weights()


def test_check_backbone_validates_normalization_and_neck_channels(monkeypatch):
    monkeypatch.setattr(initial_weights, "resolve_weights_file", lambda source: None)
    config = load_config("retinanet_bit_r50", {})
    expected = initial_weights.check_backbone(config)
    checks.check_normalization(config, expected)
    with pytest.raises(InputError, match=r"wrongly scaled.*std=\[127.5"):
        checks.check_normalization(load_config("retinanet_r50", {}), expected)
    config.model.backbone.network = "resnet18"
    with pytest.raises(InputError, match=r"gives maps of \[128, 256, 512\] channels"):
        initial_weights.check_backbone(config)
    config.model.backbone.network = "convnext_tiney"
    with pytest.raises(InputError, match="Did you mean 'convnext_tiny'"):
        initial_weights.check_backbone(config)
