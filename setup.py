"""The build hook, which installs the start-up patches that OpenMMLab's own tools need."""

import runpy
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

# Python runs this line at start-up. The finder comes last, so a compiled mmcv always wins; it
# answers for `mmcv._ext` alone and imports nothing until then.
START_UP_HOOK = (
    "import sys; sys.meta_path.append(type('SwinDenseMmcvFinder', (), {'find_spec': staticmethod("
    "lambda name, path=None, target=None: "
    "__import__('importlib.machinery').machinery.PathFinder.find_spec(name, ["
    "directory + '/compat/operators' for directory in "
    "__import__('importlib.util').util.find_spec('swin_dense').submodule_search_locations"
    "]) if name == 'mmcv._ext' else None)}))\n"
)

PATCH_SOURCE = "swin_dense/compat/removed_apis.py"
PATCH_MODULE = "_swin_dense_removed_apis"
# This finder comes first, and also imports nothing until one of the patched modules is requested.
PATCH_HOOK = (
    "import sys; sys.meta_path.insert(0, type('SwinDensePatchFinder', (), {'find_spec': "
    "staticmethod(lambda name, path=None, target=None: "
    f"__import__({PATCH_MODULE!r}).find_patched_spec(name, path) "
    f"if name in {tuple(runpy.run_path(PATCH_SOURCE)['REPLACEMENTS'])} else None)}}))\n"
)


class BuildWithStartUpHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable install skips build_lib; its wheel is assembled in install_lib.
        install = self.get_finalized_command("install")
        directory = Path(install.install_lib if self.editable_mode else self.build_lib)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "swin_dense_mmcv_ext.pth").write_text(START_UP_HOOK + PATCH_HOOK)
        self.copy_file(PATCH_SOURCE, str(directory / f"{PATCH_MODULE}.py"))


setup(
    # pyproject.toml cannot combine package discovery with a package from another directory.
    packages=[
        *find_packages(include=["swin_dense*"]),
        "swin_dense.configs",
        "swin_dense.configs._base_",
    ],
    package_dir={"swin_dense": "swin_dense", "swin_dense.configs": "configs"},
    cmdclass={"build_py": BuildWithStartUpHook},
)
