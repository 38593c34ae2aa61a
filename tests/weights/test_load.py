import functools
import os
import re

import pytest
import safetensors.torch
import timm
import torch
from mmdet.models.backbones.swin import SwinTransformer, swin_converter
from mmengine import ConfigDict

from swin_dense import InputError, SwinBackbone, SwinV2Backbone, load_weights
from swin_dense.backbones.attention import compute_log_spaced_coordinates
from swin_dense.weights import pretrained
from tests.helpers import SMALL_BACKBONE, assert_all_close, oracles, randomize_module


def to_official_keys(state):
    """Return timm's state dict with the official classifier's key names."""
    earlier = functools.partial(
        re.sub, r"layers\.(\d)\.downsample", lambda m: f"layers.{int(m[1]) - 1}.downsample"
    )
    return {earlier(key).replace("head.fc", "head"): value for key, value in state.items()}


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_equal_state(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def get_coordinate_tables(backbone):
    return [stage.blocks[1].attention.relative_coords_table for stage in backbone.stages]


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize(
    "build", [oracles.from_timm, oracles.from_torchvision, oracles.from_transformers]
)
def test_loaded_weights_reproduce_source_library_features(build, v2, tmp_path):
    oracle, compute_stages = build(v2, window=4)
    sources = [oracle.state_dict()]
    if build is oracles.from_transformers:
        oracle.save_pretrained(tmp_path / "saved")
        sources.append(tmp_path / "saved")
    images = torch.randn(1, 3, 256, 256)
    for source in sources:
        backbone = (SwinV2Backbone if v2 else SwinBackbone)(
            **SMALL_BACKBONE, window_size=4, pretrained=source
        )
        if v2 or build is not oracles.from_transformers:
            oracles.remove_output_norms(backbone)
        with torch.no_grad():
            assert_all_close(backbone.eval()(images), compute_stages(images))


@pytest.mark.parametrize("backbone_class", [SwinBackbone, SwinV2Backbone])
@pytest.mark.parametrize(
    "pack",
    [
        lambda state: {"model": to_official_keys(state), "epoch": 3},
        lambda state: {
            "state_dict": add_prefix("module.backbone.", to_official_keys(state))
            | {"neck.w": torch.ones(1)}
        },
        lambda state: {
            "model": add_prefix("encoder.", to_official_keys(state) | {"mask_token": torch.ones(1)})
        },
        lambda state: (
            add_prefix("encoder.", state)
            | add_prefix("encoder_k.", {k: -v for k, v in state.items()})
        ),
        lambda state: {key.replace("layers.", "layers_"): value for key, value in state.items()},
    ],
)
def test_load_weights_ignores_wrappers_and_prefixes(backbone_class, pack):
    state = oracles.from_timm(backbone_class is SwinV2Backbone, window=4)[0].state_dict()
    build = functools.partial(backbone_class, **SMALL_BACKBONE, window_size=4)
    assert_equal_state(build(pretrained=pack(state)), build(pretrained=state))


def test_window_size_adaptation_matches_mmdet(tmp_path):
    state = to_official_keys(oracles.from_timm(False, window=4)[0].state_dict())
    torch.save({"model": state}, file := tmp_path / "official.pth")
    init_cfg = ConfigDict(type="Pretrained", checkpoint=str(file))
    upstream = SwinTransformer(
        **SMALL_BACKBONE, window_size=7, convert_weights=True, init_cfg=init_cfg
    )
    backbone = SwinBackbone(
        **SMALL_BACKBONE, window_size=7, convert_weights=True, init_cfg=init_cfg
    )
    upstream.init_weights(), backbone.init_weights()
    assert_equal_state(backbone, upstream)
    assert_equal_state(SwinBackbone(**SMALL_BACKBONE, pretrained=swin_converter(state)), upstream)


def test_load_weights_renumbers_mmpretrain_downsample_keys():
    source = randomize_module(SwinV2Backbone(**SMALL_BACKBONE))
    later = functools.partial(re.sub, r"(\d)\.downsample", lambda m: f"{int(m[1]) + 1}.downsample")
    state = {f"backbone.{later(key)}": value for key, value in source.state_dict().items()}
    assert_equal_state(SwinV2Backbone(**SMALL_BACKBONE, pretrained=state), source)


@pytest.mark.parametrize("channels", [1, 2, 4, 7])
def test_channel_adaptation_preserves_grayscale_features(channels):
    source = randomize_module(SwinBackbone(**SMALL_BACKBONE))
    backbone = SwinBackbone(**SMALL_BACKBONE, in_channels=channels).eval()
    assert f"input channels 3 to {channels}" in str(load_weights(backbone, source.state_dict()))
    gray = torch.randn(1, 1, 40, 40)
    assert_all_close(backbone(gray.repeat(1, channels, 1, 1)), source(gray.repeat(1, 3, 1, 1)))


def test_pretrained_windows_are_inferred_and_saved(tmp_path):
    state = oracles.from_timm(True, window=4)[0].state_dict()
    safetensors.torch.save_file(
        state, file := tmp_path / "swinv2_window12to16_192to256.safetensors"
    )
    first = SwinV2Backbone(**SMALL_BACKBONE, window_size=16, pretrained=file)
    later = SwinV2Backbone(**SMALL_BACKBONE, window_size=10, pretrained=first.state_dict())
    for backbone, window in ((first, 16), (later, 10)):
        expected = [compute_log_spaced_coordinates(window, trained) for trained in (12, 12, 12, 6)]
        torch.testing.assert_close(get_coordinate_tables(backbone), expected)
    assert "not recorded" in str(load_weights(SwinV2Backbone(**SMALL_BACKBONE), state))


def test_pretrained_survives_init_weights_and_is_reported():
    source = randomize_module(SwinBackbone(**SMALL_BACKBONE))
    backbone = SwinBackbone(**SMALL_BACKBONE, pretrained=source.state_dict())
    backbone.init_weights()
    assert_equal_state(backbone, source)
    report = load_weights(backbone, oracles.from_timm(False, window=4)[0].state_dict())
    assert str(report).endswith(
        "(timm layout); adapted: window 4 to 7; left fresh: norm0, norm1, norm2, norm3."
    )


def test_load_weights_leaves_fifth_stage_uninitialized():
    options = dict(embed_dims=16, depths=(2, 2, 2, 2, 1), num_heads=(2, 2, 4, 4, 4))
    report = load_weights(SwinBackbone(**options), SwinBackbone(**SMALL_BACKBONE).state_dict())
    assert {key.split(".")[1] for key in report.uninitialized if "stages" in key} == {"3", "4"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: SwinV2Backbone(**SMALL_BACKBONE), "seems to be SwinV2Backbone"),
        (lambda: SwinBackbone(**SMALL_BACKBONE | dict(depths=(2, 2, 4, 2))), "would be dropped"),
        (lambda: SwinBackbone(**SMALL_BACKBONE | dict(depths=(2, 1, 2, 2))), "would stay random"),
        (lambda: SwinBackbone(**SMALL_BACKBONE | dict(embed_dims=32)), "embed_dims=32"),
        (lambda: timm.create_model("resnet10t"), "a ResNet"),
        (lambda: timm.create_model("test_vit"), "a Vision Transformer"),
    ],
)
def test_load_weights_rejects_mismatch_without_modifying_backbone(source, message):
    backbone = SwinBackbone(**SMALL_BACKBONE)
    before = {key: value.clone() for key, value in backbone.state_dict().items()}
    with pytest.raises(InputError, match=message):
        load_weights(backbone, source().state_dict())
    torch.testing.assert_close(dict(backbone.state_dict()), before, rtol=0, atol=0)


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
def test_load_weights_rejects_invalid_files_without_running_code(tmp_path, is_zip):
    backbone = SwinBackbone(**SMALL_BACKBONE)
    content = {"model": backbone.state_dict(), "extra": DirectoryCreator()}
    torch.save(content, "code.pth", _use_new_zipfile_serialization=is_zip)
    (tmp_path / "cut.pth").write_bytes((tmp_path / "code.pth").read_bytes()[:999])
    for name, message in [
        ("code.pth", "run code"),
        ("cut.pth", "truncated"),
        ("no/such.pth", "not exist"),
    ]:
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            load_weights(backbone, name)
    assert not (tmp_path / "ran").exists()


def test_default_hub_ids_exist_in_timm():
    tables = [*pretrained._SWIN.values(), *pretrained._SWIN_V2.values()]
    assert {name for table in tables for name in table.values()} <= set(
        timm.list_pretrained("swin*")
    )
