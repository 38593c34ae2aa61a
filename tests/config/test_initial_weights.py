"""Selecting a run's initial weights, and keeping their URL credentials out of its files."""

import functools
import http.server
import threading
from pathlib import Path

import pytest
import torch

from swin_dense import InputError, SwinBackbone, train
from swin_dense.config.loading import load_config
from tests.helpers import SEGMENTER, read_state_dict, write_config

QUICK = dict(max_iters=1, image_size=(64, 64), seed=0)
DEEPLAB = "mmseg::deeplabv3plus/deeplabv3plus_r50-d8_4xb4-80k_ade20k-512x512.py"
BACKBONE = dict(embed_dims=4, depths=(1, 1, 1, 1), num_heads=(1, 1, 2, 2))


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """Serves the test's directory."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_backbone_init_cfg_replaces_inherited_pretrained(shapes):
    torch.save(weights := SwinBackbone(**BACKBONE).state_dict(), "backbone.pth")
    init_cfg = dict(type="Pretrained", checkpoint="backbone.pth")
    model = dict(
        backbone=dict(_delete_=True, type="SwinBackbone", init_cfg=init_cfg, **BACKBONE),
        decode_head=dict(in_channels=32, c1_in_channels=4, channels=8),
        auxiliary_head=dict(in_channels=16, channels=8),
    )
    config = write_config(DEEPLAB, f"model = {model}")
    options = {"optim_wrapper.optimizer.lr": 0.0, "param_scheduler": []}
    options |= {f"{name}_dataloader.num_workers": 0 for name in ("train", "val")}
    trained = read_state_dict(train(config, data=shapes, cfg_options=options, **QUICK).last)
    torch.testing.assert_close({key: trained[f"backbone.{key}"] for key in weights}, dict(weights))
    with pytest.raises(InputError, match=r"both in model\.pretrained and in model\.backbone"):
        train(config, data=shapes, work_dir="other", cfg_options={"model.pretrained": "a.pth"})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model.backbone.type": "ResNet"}, "open-mmlab://resnet50_v1c"),
        ({"model.backbone.type": "SwinBackbone"}, None),
        ({"model.backbone.init_cfg": None}, None),
    ],
)
def test_load_config_drops_inherited_pretrained_only_if_replaced(options, expected):
    assert load_config(write_config(DEEPLAB), options).model.pretrained == expected


def test_url_token_reaches_no_file_or_message(server_url, shapes, capsys):
    def make_url(name):
        return f"{server_url}/{name}?token=DUMMY_TOKEN"

    weights = read_state_dict(train(SEGMENTER, data=shapes, work_dir="first", **QUICK).last)
    torch.save({k: v for k, v in weights.items() if k.startswith("backbone.")}, "backbone.pth")
    torch.save({k[12:]: v for k, v in weights.items() if k.startswith("decode_head.")}, "head.pth")
    head_cfg = dict(type="Pretrained", checkpoint=make_url("head.pth"))
    config = write_config(
        SEGMENTER,
        f"model = dict(decode_head=dict(init_cfg={head_cfg}))",
        f"unused_variable = {make_url('data.zip')!r}",
    )
    for index, options in enumerate(
        [
            dict(config=config),
            dict(config=SEGMENTER, pretrained=make_url("backbone.pth")),
            dict(config=SEGMENTER, load_from=make_url("first/best.pth")),
            dict(config=SEGMENTER, resume=make_url("first/iter_1.pth")),
        ]
    ):
        train(data=shapes, work_dir=f"runs/{index}", **options, **QUICK)
    with pytest.raises(InputError, match="cannot be resumed") as caught:
        train(SEGMENTER, resume=make_url("first/best.pth"))
    files = [path for path in Path("runs").rglob("*") if path.is_file()]
    assert {".pth", ".py", ".log"} <= {path.suffix for path in files}
    assert [path for path in files if b"DUMMY_TOKEN" in path.read_bytes()] == []
    assert "DUMMY_TOKEN" not in str(caught.value) + capsys.readouterr().out
