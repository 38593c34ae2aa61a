import os

import pytest
import torch

# Triton reads this when it is imported, which other libraries do early.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from mmengine.registry import DefaultScope

from swin_dense.cli import main
from swin_dense.datasets.synthetic import write_shapes_dataset
from tests.helpers import SHARED


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    # The suite must stand alone, so a download is a failure.
    os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def fresh_state(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    DefaultScope.get_instance(str(tmp_path), scope_name="mmdet")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    write_shapes_dataset(root, train=7, val=3, size=64)
    return root


@pytest.fixture
def own_shapes(tmp_path):
    """A dataset that the test may change."""
    write_shapes_dataset(tmp_path / "data", train=4, val=2, size=64)
    return tmp_path / "data"


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the sample datasets")
    return SHARED


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Returns its error message if that is expected."""

    def run(*arguments, status=0):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def command(shapes):
    def arguments(config, *more, work_dir="run", data=shapes):
        small = ("--image-size", 64, 64, "--seed", 0)
        return ["train", config, "--data", data, "--work-dir", work_dir, *small, *more]

    return arguments


@pytest.fixture
def equal_samples(monkeypatch):
    """Make our sampler and mmdet's both take the first boxes, whose order padding keeps."""

    def draw_keys(_, assigned):
        keys = torch.linspace(0.99, 0, assigned.shape[1], device=assigned.device)
        return keys.expand(assigned.shape)

    monkeypatch.setattr("swin_dense.heads.task_modules.sampling.RandomSampler.draw_keys", draw_keys)
    upstream = "mmdet.models.task_modules.RandomSampler.random_choice"
    monkeypatch.setattr(upstream, lambda _, indices, count: indices[:count])
