"""What the commands import when they run as a process."""

import re
from pathlib import Path

import pytest

from swin_dense.compat.deferred_imports import defer_unused_imports
from tests.helpers import DETECTOR, ROOT, SEGMENTER, mark_slow
from tests.helpers.processes import run_python


def run_tool(name, *arguments):
    """Return the completed process, and the modules that it imported."""
    result = run_python("-X", "importtime", ROOT / "tools" / name, *arguments)
    return result, set(re.findall(r"^import time:.*\| +(\S+)$", result.stderr, re.MULTILINE))


def read_files(directory):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.parametrize("model", ["upernet", mark_slow("mask_rcnn")])
def test_predict_process_writes_the_same_files_without_unused_libraries(cli, shapes, model):
    arguments = ROOT / f"tests/fixtures/{model}_format_1.pth", shapes / "images/val", "absent.png"
    cli("predict", *arguments, "--out", "expected", status=2)
    result, modules = run_tool("predict.py", *arguments, "--out", "actual")
    assert result.returncode == 2 and "results for 3 of 4 files" in result.stdout
    assert read_files("actual") == read_files("expected") != {}
    unused = {"torch._dynamo", "sympy", "scipy", "timm", "transformers", "matplotlib.figure"}
    assert "torch" in modules and modules & unused == set()


@pytest.mark.slow
@pytest.mark.parametrize("config", [DETECTOR, SEGMENTER], ids=["detector", "segmenter"])
def test_test_process_writes_the_same_metrics_without_unused_libraries(
    cli, command, shapes, config
):
    cli(*command(config, "--max-iters", 2))
    arguments = "run/best.pth", "--data", shapes, "--show-dir", "images"
    cli("test", *arguments, "--out", "expected.json")
    result, modules = run_tool("test.py", *arguments, "--out", "actual.json")
    assert result.returncode == 0, result.stderr
    assert Path("actual.json").read_text() == Path("expected.json").read_text()
    assert "torch" in modules and modules & {"torch._dynamo", "timm", "transformers"} == set()


def test_check_data_process_does_not_import_torch(shapes):
    result, modules = run_tool("check_data.py", shapes)
    assert result.returncode == 0 and "numpy" in modules and "torch" not in modules


def test_deferred_import_resolves_on_call_and_spares_other_packages():
    source = "import scipy.special\nfrom scipy.special import comb"
    upstream, other = {"__package__": "mmdet.models"}, {"__package__": "plugin"}
    with defer_unused_imports():
        exec(source, upstream)
        exec(source, other)
    assert upstream["comb"] is not other["comb"] and other["scipy"].__name__ == "scipy"
    assert upstream["comb"](5, 2) == upstream["scipy"].special.comb(5, 2) == 10
