"""The interpreter accepts code that the compiler refuses, so the kernels are also compiled, which needs no GPU."""

import os
import subprocess
import sys
from types import SimpleNamespace


def test_the_kernels_compile_for_an_h100(device):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}  # a process either interprets or compiles
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def compile_kernels():
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from nearbound.methods.gpu import measure, scan, sift
    from nearbound.metrics import find_metric

    target, assembly, run = GPUTarget("cuda", 90, 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def compile_only(kernel, *arguments, **options):
        assembly[kernel.__name__] = run(kernel, *arguments, **{**options, "warmup": True}).asm["ptx"]

    triton.JITFunction.run = compile_only
    rows, members = torch.ones((100, 97)), torch.arange(100)
    built = scan.GpuScan(rows, find_metric("cosine"), "cpu")
    queries = built._frame.encode(rows, members, as_queries=True)
    for engine in (False, True):
        sift._has_copy_engine = lambda device, engine=engine: engine
        marks, _ = sift.sift(queries, queries.bases, built._codes, 0, 100)
    found = sift.marked_rows(marks, members, built._order, 5)
    measure.measure(built.metric, rows, members, rows, found)

    assert "wgmma" in assembly["_sift"]  # the tensor cores' instruction
    assert not any(name in assembly["_measure"] for name in ("fma.", ".approx"))  # these round unlike the CPU


if __name__ == "__main__":
    compile_kernels()
