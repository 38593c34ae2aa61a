"""The launcher's cache of compiled kernels."""

import itertools

import pytest
import torch

from swin_dense.ops.triton import launcher

pytest.importorskip("triton")


class RecordingKernel:
    """Stands for a Triton function, and for the kernel that it compiles."""

    arg_names = ("p_x", "count", "FIRST", "SECOND")

    def __init__(self):
        self.fn, self.calls = object(), []

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            self.calls.append((grid, arguments[1:], options))
            return self

        return launch


def test_launch_kernel_reuses_compiled_kernel_only_for_same_specialization(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: -1, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 7, raising=False)
    kernel, x = RecordingKernel(), torch.zeros(8)
    for tensor, count, first in ((x, 3, 1), (x, 5, 1), (x[1:], 5, 1), (x, 16, 1), (x, 5, 0)):
        launcher.launch_kernel(kernel, count, tensor, count, SECOND=2, FIRST=first, num_warps=4)
    assert [len(grid) == 3 for grid, *_ in kernel.calls] == [False, True, False, False, False]
    assert kernel.calls[1] == ((5, 1, 1), (5, 1, 2), {"stream": 7})


def test_describe_arguments_separates_all_that_triton_separates():
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.nvidia.compiler import CUDABackend

    floats, halves = torch.zeros(32), torch.zeros(32, dtype=torch.bfloat16)
    values = [None, 1.0, 16.0, 0.5, 0, 1, 2, 16, 17, -100, 2**31 - 16, 2**31, 2**31 + 1, -(2**32)]
    values += [floats, floats[1:], floats[4:], halves, halves[4:], torch.nn.Parameter(floats)]
    values += [(floats, floats), (floats, floats[1:]), (floats,)]
    rows = [
        (description, native_specialize_impl(CUDABackend, value, False, True, True))
        for value, description in zip(values, launcher._describe_arguments(values), strict=True)
    ]
    pairs = [(a[1], b[1]) for a, b in itertools.combinations(rows, 2) if a[0] == b[0]]
    assert pairs and all(a == b for a, b in pairs)
