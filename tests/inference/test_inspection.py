from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS
from PIL import Image

from swin_dense import SwinBackbone
from swin_dense.backbones.attention_maps import BlockInfo
from swin_dense.config.options import InspectOptions
from swin_dense.inference import inspection
from swin_dense.inference.trained_model import TrainedModel
from swin_dense.visualization import inspection_plots as plots
from tests.helpers import ROOT, assert_close, mark_slow, randomize_module, write_config

DETECTOR_CHECKPOINT = ROOT / "tests/fixtures/mask_rcnn_format_1.pth"
SEGMENTER_CHECKPOINT = ROOT / "tests/fixtures/upernet_format_1.pth"


@pytest.fixture
def marked_image():
    """A black 300x170 image with a white square around the pixel (250, 40)."""
    pixels = np.zeros((170, 300, 3), np.uint8)
    pixels[35:46, 245:256] = 255
    Image.fromarray(pixels).save("marked.png")
    return "marked.png"


def test_inspect_writes_figures_and_arrays_and_keeps_existing_results(cli, marked_image):
    arguments = "inspect", DETECTOR_CHECKPOINT, marked_image, "--out", "out", "--point", 250, 40
    cli(*arguments)
    names = "features", "receptive_field", "attention", "attention_distance"
    names += tuple(f"attention_stage{stage}" for stage in range(4))
    assert {path.stem for path in Path("out").glob("*.png")} == set(names)
    arrays = np.load("out/arrays.npz")
    x, y = arrays["point"]
    # The first block's window is the 7x7 tokens of 4 pixels that contain the point.
    rows, columns = arrays["attention_stage0_block0"][0].nonzero()
    assert {*rows // 7} == {y // 28} and {*columns // 7} == {x // 28}
    field = arrays["receptive_field_stage0"]
    assert field.shape == arrays["image"].shape[:2] and field[y, x] > 0 and not field[:, 0].any()
    assert "--overwrite" in cli(*arguments, status=2)


@pytest.mark.parametrize("checkpoint", [DETECTOR_CHECKPOINT, SEGMENTER_CHECKPOINT])
def test_point_follows_resizing_and_cropping(checkpoint, marked_image):
    trained = TrainedModel.from_checkpoint(checkpoint, None)
    for tile, crop_size in ((None, None), (64, (64, 64)), (None, (24, 40))):
        if crop_size and not tile:
            trained.config.model.test_cfg = dict(mode="slide", crop_size=crop_size)
        options = InspectOptions(checkpoint, marked_image, out="out", point=(250, 40), tile=tile)
        images, view = inspection._prepare_input(trained, options)
        rows, columns = view.image[..., 0].nonzero()
        assert view.point == pytest.approx((columns.mean(), rows.mean()), abs=1)
        assert images[0, 0, view.point[1], view.point[0]] == images[0, 0].max()
        height, width = view.image.shape[:2]
        assert (height, width) == (crop_size or pytest.approx((width * 17 / 30, width), abs=1))


def test_inspect_rejects_invalid_input_without_writing(cli, marked_image, monkeypatch):
    def get_error(*arguments):
        return cli("inspect", DETECTOR_CHECKPOINT, *arguments, "--out", "out", status=2)

    Path("broken.jpg").write_text("text")
    assert "is a directory" in get_error(".")
    assert "absent.jpg" in get_error("absent.jpg")
    assert "broken.jpg cannot be read" in get_error("broken.jpg")
    assert "which is 300x170" in get_error(marked_image, "--point", 10, 170)
    monkeypatch.setattr(inspection, "_MAX_INPUT_PIXELS", 100)
    assert "--tile" in get_error(marked_image)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "backbone",
    [
        dict(type="swin_dense.models.resnet.ResNet", depth=18, base_channels=4, stem_channels=4),
        mark_slow(dict(type="PyramidBackbone", network="vit_tiny_patch16_224", depth=4)),
    ],
    ids=["resnet", "vit"],
)
def test_inspect_takes_baseline_weights_and_removes_stale_figures(backbone, cli, marked_image):
    module = MODELS.build(backbone)
    torch.save(getattr(module, "create_timm", lambda: module)().state_dict(), "backbone.pth")
    normalization = dict(mean=[127.5] * 3, std=[127.5] * 3) if "network" in backbone else {}
    config = write_config(
        ROOT / "tests/configs/tiny_upernet.py",
        f"model = dict(backbone={dict(backbone, _delete_=True)},",
        f"    decode_head=dict(in_channels={list(module.out_channels)}),",
        f"    data_preprocessor={normalization})",
    )
    Path("out").mkdir()
    inspection.save_figure(plots.Figure(), Path("out/attention.png"))
    options = "--config", config, "--tile", 64, "--out", "out", "--overwrite"
    cli("inspect", "backbone.pth", marked_image, *options)
    assert {path.stem for path in Path("out").iterdir()} == {
        "features",
        "receptive_field",
        "arrays",
    }
    arrays = np.load("out/arrays.npz")
    assert all(arrays[f"receptive_field_stage{stage}"][28:36, 28:36].any() for stage in range(4))


def test_compute_receptive_field_estimates_jacobian_norm():
    # The output norm has its initial weights, so the plain sum of its channels is constant.
    backbone = randomize_module(
        SwinBackbone(embed_dims=8, depths=(2,), num_heads=(2,), backend="reference")
    )
    backbone.norm0.reset_parameters()
    images = torch.randn(1, 3, 24, 36, requires_grad=True)
    (features,) = backbone(images)
    gradients = [
        torch.autograd.grad(value, images, retain_graph=True)[0] for value in features[0, :, 2, 5]
    ]
    expected = torch.cat(gradients).square().sum((0, 1)).sqrt()
    assert_close(inspection.compute_receptive_field(images, features, 2, 5, 200), expected, 0.1)


def test_compute_field_radius_contains_nine_tenths_of_squared_norm():
    field = np.zeros((20, 30))
    field[5, 10], field[8, 14], field[19, 29] = 2, 1, 0.5
    assert plots.compute_field_radius(field, (10, 5)) == 5


def test_attention_panel_outlines_window_cropped_by_shift():
    view = plots.View(np.zeros((40, 60, 3), np.uint8), (3, 30))
    block = plots.BlockResult(BlockInfo(0, 1, 4, 4, 2), np.ones((1, 10, 15)), np.ones(1))
    axes = plots.plot_mean_attention(view, [block]).axes[0]
    assert axes.patches[0].get_bbox().bounds == (-8, 24, 16, 16)
    assert [segment[0, 0] for segment in axes.collections[0].get_segments()] == [8, 24]
    assert axes.images[1].get_array().count() == 2 * 4
