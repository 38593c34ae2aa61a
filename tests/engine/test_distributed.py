"""Two ranks that share nothing but the work directory."""

import datetime
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from swin_dense import InputError, evaluate, train
from swin_dense.engine.runner.distributed import wait_for_all_ranks
from tests.helpers import SEGMENTER


def run_rank(rank, root, function, arguments):
    torch.set_num_threads(1)
    (root / f"node_{rank}").mkdir()
    os.chdir(root / f"node_{rank}")
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=2)
    return function(rank, *arguments)


def run_ranks(function, *arguments):
    """Return the future of `function(rank, *arguments)` for each of two ranks."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        return [pool.submit(run_rank, rank, Path.cwd(), function, arguments) for rank in (0, 1)]


def train_on_cpu(rank, data, work_dir):
    options = dict(max_iters=1, image_size=(64, 64), seed=0, device="cpu")
    return train(SEGMENTER, data=data, work_dir=work_dir, **options).metrics


def start_slowly(rank):
    torch.distributed.group.WORLD.set_timeout(datetime.timedelta(seconds=2))
    with wait_for_all_ranks():
        time.sleep(4 * rank)
    torch.distributed.all_reduce(total := torch.tensor(rank + 1))
    return int(total)


def fail_on_second_rank(rank):
    with wait_for_all_ranks():
        if rank:
            raise InputError("data/0.png is truncated.")


def test_validation_needs_only_shared_work_dir(shapes, tmp_path):
    first, second = (job.result() for job in run_ranks(train_on_cpu, shapes, tmp_path / "run"))
    assert not list(tmp_path.glob("node_*/*"))
    assert first == second == evaluate("run/best.pth", data=shapes, device="cpu")


def test_wait_for_all_ranks_outlasts_default_timeout():
    assert [job.result() for job in run_ranks(start_slowly)] == [3, 3]


def test_wait_for_all_ranks_raises_error_on_every_rank():
    for job in run_ranks(fail_on_second_rank):
        with pytest.raises(InputError, match=r"data/0\.png is truncated"):
            job.result()
