"""OpenMMLab without `pkgutil.find_loader`, `pkg_resources` and DDP's `broadcast_buffers`."""

import sys
import warnings
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import mmdet
import mmseg
import pytest
import torch
from mmcv.utils import ext_loader
from mmengine.model import MMDistributedDataParallel
from mmengine.utils import get_installed_path, is_installed
from mmengine.utils.dl_utils import mmcv_full_available

from tests.helpers.processes import assert_runs


def test_operator_checks_follow_the_extension_module(monkeypatch):
    assert ext_loader.check_ops_exist() and mmcv_full_available()
    monkeypatch.setitem(sys.modules, "mmcv._ext", None)
    assert not ext_loader.check_ops_exist() and not mmcv_full_available()


def test_packages_are_located_without_pkg_resources(monkeypatch, tmp_path):
    # A clone in the working directory is a namespace package with the distribution's name.
    Path("mmsegmentation").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "pkg_resources", None)
    for name, module in (("mmdet", mmdet), ("mmseg", mmseg), ("mmsegmentation", mmseg)):
        assert is_installed(name)
        assert get_installed_path(name) == str(Path(module.__file__).parent)
    assert not is_installed("absent_package")
    with pytest.raises(PackageNotFoundError, match="absent_package"):
        get_installed_path("absent_package")


def test_start_up_hook_resolves_mmdet_base_before_swin_dense_is_imported():
    Path("config.py").write_text("_base_ = ['mmdet::_base_/default_runtime.py']")
    code = "import sys; sys.modules['pkg_resources'] = None\n"
    code += "from mmengine import Config\n"
    code += "print(Config.fromfile('config.py').default_scope, 'swin_dense' in sys.modules)"
    assert assert_runs("-c", code).split() == ["mmdet", "False"]


def test_import_applies_patches_without_start_up_hook():
    code = "import sys; sys.modules['pkg_resources'] = None\n"
    code += "sys.meta_path[:] = [f for f in sys.meta_path if 'SwinDensePatch' not in repr(f)]\n"
    code += "from mmengine.utils import package_utils; import swin_dense, mmengine\n"
    code += "print(mmengine.is_installed('mmdet'))"
    assert assert_runs("-c", code).split() == ["True"]


def test_ddp_wrapper_disables_buffer_sync_without_deprecated_argument():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with warnings.catch_warnings(action="error", category=FutureWarning):
            wrapper = MMDistributedDataParallel(torch.nn.BatchNorm1d(2), broadcast_buffers=False)
        assert not wrapper.will_sync_module_buffers()
    finally:
        torch.distributed.destroy_process_group()
