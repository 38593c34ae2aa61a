"""The packaged configs against upstream's, and the backbones in upstream models."""

import copy
import functools
from pathlib import Path

import mmdet
import mmseg
import pytest
import torch
from mmdet.testing import demo_mm_inputs
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from swin_dense import SwinBackbone
from swin_dense.config.initial_weights import clear_init_cfg
from swin_dense.heads import use_upstream_modules
from swin_dense.utils.containers import iter_dicts
from tests.helpers import (
    ROOT,
    SMALL_BACKBONE,
    assert_close,
    get_gradients,
    mark_slow,
    randomize_module,
)

MMDET, MMSEG = (Path(package.__file__).parent / ".mim/configs" for package in (mmdet, mmseg))
UPSTREAM_CONFIGS = {
    "mask_rcnn": MMDET / "swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py",
    "upernet": MMSEG / "swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py",
}


def load_packaged_config(name):
    return Config.fromfile(ROOT / f"configs/{name}.py")


def build(config):
    clear_init_cfg(config)
    init_default_scope(config.default_scope)
    return revert_sync_batchnorm(MODELS.build(config.model))


def make_batch(config):
    if config.default_scope == "mmdet":
        return demo_mm_inputs(2, [[3, 96, 128]] * 2, num_items=[2, 3], with_mask=True)
    samples = [
        SegDataSample(gt_sem_seg=PixelData(data=torch.randint(5, (1, 64, 64)))) for _ in "ab"
    ]
    config.model.data_preprocessor.size = (64, 64)
    return dict(inputs=list(torch.randint(256, (2, 3, 64, 64))), data_samples=samples)


def get_weight_decays(model, config):
    groups = build_optim_wrapper(model, copy.deepcopy(config.optim_wrapper)).optimizer.param_groups
    decay = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    return {name: decay[parameter] for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("method", UPSTREAM_CONFIGS)
def test_packaged_config_equals_upstream_recipe(method):
    optimized, upstream = (
        load_packaged_config(f"{method}_swin_t").to_dict(),
        Config.fromfile(UPSTREAM_CONFIGS[method]).to_dict(),
    )
    use_upstream_modules(optimized["model"])
    optimized["model"]["data_preprocessor"].pop("non_blocking", None)
    for section in iter_dicts(optimized):
        section.pop("_scope_", None)
    specs = []
    for config in (optimized, upstream):
        options = config["model"].pop("backbone")
        with torch.device("meta"):
            specs.append(SwinBackbone(**{k: v for k, v in options.items() if k != "type"}))
    assert repr(specs[0]) == repr(specs[1])
    assert specs[0].spec.drop_path_rate == specs[1].spec.drop_path_rate
    assert {key: optimized[key] for key in upstream} == upstream
    assert optimized["auto_scale_lr"] == dict(enable=False, base_batch_size=16)
    added = {key for key in set(optimized) - set(upstream) if not key.startswith("fast_")}
    assert added <= {"custom_imports", "neck", "auto_scale_lr", "amp", "gpu_workers"}


@pytest.mark.parametrize(("method", "count"), [("mask_rcnn", 47_794_602), ("upernet", 59_941_862)])
def test_packaged_model_matches_upstream_losses_gradients_and_decay(method, count, equal_samples):
    configs = load_packaged_config(f"{method}_swin_t"), Config.fromfile(UPSTREAM_CONFIGS[method])
    batch = make_batch(configs[0])
    configs[1].model.data_preprocessor = configs[0].model.data_preprocessor
    for config in configs if method == "mask_rcnn" else ():
        config.model.train_cfg.rcnn.sampler.num = 16
    optimized, upstream = map(build, configs)
    assert sum(parameter.numel() for parameter in optimized.parameters()) == count
    assert get_weight_decays(optimized, configs[0]) == get_weight_decays(upstream, configs[1])
    randomize_module(upstream.backbone)
    optimized.load_state_dict(upstream.state_dict())
    losses = []
    # In float64, since a rounding could reorder proposals and so change the sample.
    for model in (optimized, upstream):
        model.train()
        model.backbone.double()
        model.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        model.backbone.register_forward_hook(lambda _, __, maps: [out.float() for out in maps])
        model.backbone.eval()
        torch.manual_seed(1)
        total, parts = model.parse_losses(
            model(**model.data_preprocessor(copy.deepcopy(batch), True), mode="loss")
        )
        total.backward()
        losses.append(parts)
    torch.testing.assert_close(*losses, rtol=1e-5, atol=1e-6)
    for name, gradient in get_gradients(upstream.backbone).items():
        actual = optimized.backbone.get_parameter(name).grad
        if method == "upernet" and name in ("norm0.bias", "norm1.bias"):
            # The batch norms that follow cancel these, so their true gradient is zero.
            assert max(actual.abs().max(), gradient.abs().max()) < 1e-8
        else:
            assert_close(actual, gradient, name=name)


@pytest.mark.parametrize("method", UPSTREAM_CONFIGS)
def test_swinv2_configs_exclude_cpb_mlp_and_logit_scale_from_decay(method):
    config = load_packaged_config(f"{method}_swinv2_t")
    with torch.device("meta"):
        model = build(config)
    for name, decay in get_weight_decays(model, config).items():
        assert (decay == 0) == any(value in name for value in ("norm", "cpb_mlp", "logit_scale")), (
            name
        )


@pytest.mark.parametrize(
    ("path", "type_name"),
    [
        mark_slow(MMDET / "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", "SwinBackbone"),
        mark_slow(MMDET / "retinanet/retinanet_r50_fpn_1x_coco.py", "SwinV2Backbone"),
        (MMDET / "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py", "SwinBackbone"),
        (MMDET / "dino/dino-4scale_r50_8xb2-12e_coco.py", "SwinBackbone"),
        mark_slow(MMDET / "mask2former/mask2former_r50_8xb2-lsj-50e_coco.py", "SwinV2Backbone"),
        (MMSEG / "mask2former/mask2former_r50_8xb2-160k_ade20k-512x512.py", "SwinBackbone"),
    ],
    ids=lambda value: getattr(value, "stem", value),
)
def test_backbone_trains_in_upstream_models(path, type_name):
    config = Config.fromfile(path)
    model = config.model
    stages = model.backbone.out_indices
    model.backbone = dict(type=type_name, **SMALL_BACKBONE, out_indices=stages)
    reader = model.get("neck") or model.get("panoptic_head") or model.decode_head
    reader.in_channels = [16 * 2**stage for stage in stages]
    model.data_preprocessor.pop("batch_augments", None)
    if "num_queries" in model:
        model.num_queries = 50
    batch = make_batch(config)
    detector = build(config)
    detector.init_weights()
    before = detector.backbone.patch_embed.projection.weight.clone()
    optimizer = build_optim_wrapper(detector, dict(optimizer=dict(type="AdamW", weight_decay=0)))
    # Twice, because DINO's last layers start at zero and pass nothing back.
    for _ in range(2):
        assert detector.train_step(copy.deepcopy(batch), optimizer)["loss"].isfinite()
    assert not torch.equal(detector.backbone.patch_embed.projection.weight, before)


def test_backbone_accepts_every_upstream_swin_config(monkeypatch):
    # Upstream reads its drop rates out of a tensor, which the meta device cannot do.
    monkeypatch.setattr(torch, "linspace", functools.partial(torch.linspace, device="cpu"))
    blocks = {}
    for path in [*MMDET.rglob("*swin*.py"), *MMSEG.rglob("*swin*.py")]:
        block = Config.fromfile(path, import_custom_modules=False).get("model", {}).get("backbone")
        if block and block["type"] == "SwinTransformer":
            blocks[repr({**block, "init_cfg": None})] = block
    assert len(blocks) > 10
    for block in blocks.values():
        with torch.device("meta"):
            optimized = MODELS.build({**block, "type": "SwinBackbone"})
            upstream = mmdet.models.SwinTransformer(
                **{k: v for k, v in block.items() if k != "type"}
            )
        shapes = [
            {key: value.shape for key, value in m.state_dict().items()}
            for m in (optimized, upstream)
        ]
        assert shapes[0] == shapes[1]
