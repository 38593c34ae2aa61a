"""The key under which autotune results are cached."""

from pathlib import Path

import pytest
import torch

from swin_dense.backbones.backends import autotune


@pytest.mark.parametrize(
    "source", ["ops/triton/kernels/attention.py", "backbones/backends/implementations.py"]
)
def test_cache_key_changes_with_source_file(source, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(autotune, "_get_driver_version", lambda: "1")
    device, read_bytes = torch.device("cpu"), Path.read_bytes
    original = autotune.get_environment_versions(device)
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: read_bytes(path) + b"#" * path.match(source)
    )
    assert autotune.get_environment_versions(device) != original
