import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT, mark_slow
from tests.helpers.graph_cases import CHECKS

LONG_CHECKS = [x for x in CHECKS if x.endswith(("training", "mmengine", "matches", "captured"))]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CHECKS)
def test_graphs_on_gpu(name):
    CHECKS[name]()


@pytest.mark.parametrize(
    "names",
    [
        ["launch_count", "detector_training", *(x for x in CHECKS if x not in LONG_CHECKS)],
        mark_slow([name for name in LONG_CHECKS if name != "detector_training"]),
    ],
    ids=["steps", "runs"],
)
def test_graphs_on_stand_in_device(names, shared):
    if not torch.version.cuda or torch.cuda.is_available():
        pytest.skip("the stand-in needs a CUDA build of torch, and no GPU")
    paths = os.pathsep.join([str(shared / "gpu"), str(ROOT)])
    command = [sys.executable, ROOT / "tests/scripts/simulate_gpu.py", *names]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    assert result.stdout.count(b"PASSED") == len(names)


@pytest.mark.gpu
@pytest.mark.parametrize("_", [None if torch.cuda.is_available() else mark_slow(None)])
def test_two_processes_average_their_gradients(_, request):
    paths = [str(ROOT), os.environ.get("PYTHONPATH", "")]
    call = "from tests.helpers import graph_cases as g; g.compare_processes_with_accumulation()"
    program = ["--no-python", sys.executable, "-c", call]
    if not torch.cuda.is_available():
        paths.append(str(request.getfixturevalue("shared") / "gpu"))
        program = [ROOT / "tests/scripts/simulate_gpu.py", "processes"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run([*launcher, *program], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
