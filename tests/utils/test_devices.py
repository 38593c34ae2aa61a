import os
from types import SimpleNamespace

import mmengine.device.utils
import pytest
import torch
from mmengine import Config

from swin_dense.config.overrides import UserOverrides
from swin_dense.config.runtime import configure_workers
from swin_dense.utils import devices
from tests.helpers import SEGMENTER


@pytest.mark.parametrize("default_name", ["mps", "cuda:99"])
def test_use_device_falls_back_to_cpu(default_name, monkeypatch):
    monkeypatch.setattr(mmengine.device.utils, "DEVICE", default_name)
    with devices.use_device(None) as device:
        assert device.type == mmengine.device.get_device() == "cpu"
    assert mmengine.device.get_device() == default_name


@pytest.mark.parametrize(
    "command",
    [
        ["train", SEGMENTER],
        ["test", SEGMENTER, "a.pth"],
        ["export", "a.pth", "--out", "a.onnx"],
        ["benchmark", SEGMENTER],
        ["demo"],
    ],
    ids=lambda command: command[0],
)
def test_commands_reject_unusable_device(command, cli):
    assert "cuda:99 cannot be used" in cli(*command, "--device", "cuda:99", status=2)


@pytest.mark.parametrize(
    ("hip", "major", "name", "dtype"),
    [
        (None, 7, "", torch.float16),
        (None, 8, "", torch.bfloat16),
        ("6.4", 10, "gfx1030", torch.float16),
        ("6.4", 9, "gfx90a:sramecc+", torch.bfloat16),
    ],
)
def test_get_half_dtype_selects_bfloat16_only_if_native(hip, major, name, dtype, monkeypatch):
    properties = SimpleNamespace(major=major, gcnArchName=name)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert devices.get_half_dtype("cuda") == dtype


def test_configure_workers_respects_cpu_affinity(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    config = Config({"train_dataloader": {"num_workers": 8, "dataset": {}}})
    configure_workers(config, UserOverrides())
    assert config.train_dataloader.num_workers == 1


@pytest.mark.parametrize("setting", [torch.backends, torch.backends.cuda.matmul])
def test_disable_tf32_overrides_and_restores_fp32_precision(setting):
    backends = torch.backends
    operators = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    setting.fp32_precision = "tf32"
    try:
        expected = [operator.fp32_precision for operator in operators]
        with devices.disable_tf32():
            assert [operator.fp32_precision for operator in operators] == ["ieee"] * 3
        assert [operator.fp32_precision for operator in operators] == expected
    finally:
        setting.fp32_precision = "none"
    # The operator inherits its value again.
    assert backends.cuda.matmul.fp32_precision == "none"
