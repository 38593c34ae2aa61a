"""Compile every kernel that some backbones launch, with no GPU. Prints a JSON line for each.

python tests/scripts/compile_kernels.py CAPABILITY ARCH,WINDOW,DTYPE[,v2]...
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from swin_dense.backbones.swin import Swin, SwinV2
from swin_dense.ops.triton import launcher

NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def record_launches(arch, window, dtype, v2=False):
    """One training step's launches. Nothing runs, so the tensors hold no meaningful values."""
    launches, dtype = [], getattr(torch, dtype)
    launcher.launch_kernel = lambda kernel, _, *values, **options: launches.append(
        (kernel, values, options)
    )
    kind = SwinV2 if v2 else Swin
    depths = (2,) if arch == "first" else (2, 2, 2, 2)
    backbone = kind("tiny" if arch == "first" else arch, window_size=int(window), depths=depths)
    backbone.selector.forced = "fused"
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        outputs = backbone(torch.zeros(1, 3, 64, 64))
    torch.autograd.backward(outputs, [torch.zeros(out.shape) for out in outputs])
    return launches


def specialize_arguments(kernel, values, options):
    """As Triton does at a launch."""
    constants = {name: value for name, value in options.items() if name in kernel.arg_names}
    signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for index, (parameter, value) in enumerate(zip(kernel.params, values, strict=False)):
        if value is None:
            constants[parameter.name] = None
            continue
        is_tensor = torch.is_tensor(value)
        kind = f"*{NAMES[value.dtype]}" if is_tensor else "i32" if type(value) is int else "fp32"
        signature[parameter.name] = kind
        number = value.data_ptr() if is_tensor else value
        is_exempt = parameter.do_not_specialize or parameter.do_not_specialize_on_alignment
        if kind != "fp32" and number % 16 == 0 and not is_exempt:
            aligned[index,] = [["tt.divisibility", 16]]
    return signature, constants, aligned


def read_resource_usage(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = f"{triton.__path__[0]}/backends/nvidia/bin/cuobjdump"
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "tensor_cores": "mma" in compiled.asm["ptx"],
    }


if __name__ == "__main__":
    target, seen = GPUTarget("cuda", int(sys.argv[1]), 32), set()
    launcher.get_major_version = lambda _: target.arch // 10
    for case in sys.argv[2:]:
        for kernel, values, options in record_launches(*case.split(",")):
            source = specialize_arguments(kernel, values, options)
            if (key := repr((kernel, source))) not in seen:
                seen.add(key)
                settings = {k: v for k, v in options.items() if k not in kernel.arg_names}
                compiled = triton.compile(
                    triton.compiler.ASTSource(kernel, *source), target, settings
                )
                name = f"{kernel.fn.__module__.rpartition('.')[2]} {kernel.fn.__name__}"
                flags = {k: v for k, v in options.items() if k in ("SHIFT", "C") or v is True}
                print(
                    json.dumps(
                        {"case": case, "kernel": name, **flags, **read_resource_usage(compiled)}
                    )
                )
