"""What the processor is, and which of its instructions each library may use."""

import contextlib
import os
import platform
import re
from datetime import date
from importlib import metadata
from pathlib import Path

from llvmlite import binding

AVX2_ONLY = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+popcnt",
    "FAISS_SIMD_LEVEL": "AVX2",
}
# The processor feature that marks each instruction set, best first, and OpenBLAS's kernel for it.
INSTRUCTIONS = {
    "avx512vnni": ("avx512-vnni", "SkylakeX"),
    "avx512bw": ("avx512", "SkylakeX"),
    "avx2": ("avx2", "Haswell"),
}
PACKAGES = ("nearbound", "numpy", "numba", "faiss-cpu", "rabitqlib", "scipy", "scikit-learn", "pynndescent", "annoy")


def configure(avx2_only: bool) -> str:
    """Set the environment, which must precede importing NumPy, and name the instruction set in use."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    features = {"avx2": True} if avx2_only else binding.get_host_cpu_features()
    if avx2_only:
        os.environ.update(AVX2_ONLY)
    for feature, (name, kernel) in INSTRUCTIONS.items():
        if features.get(feature):
            # Left alone, the old OpenBLAS in Faiss's wheel takes a recent processor for one without AVX.
            os.environ["OPENBLAS_CORETYPE"] = kernel
            return name
    return platform.machine().lower()


def describe() -> dict[str, str]:
    """The processor, the kernels that the libraries really chose, and their versions."""
    import faiss
    from threadpoolctl import threadpool_info

    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    versions = []
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    blas = sorted({pool["architecture"] for pool in threadpool_info() if pool.get("architecture")})
    return {
        "processor": f"{name} ({binding.get_host_cpu_name()}), {os.cpu_count()} cores",
        "kernels": f"OpenBLAS {' and '.join(blas)}, Faiss {faiss.SIMDConfig.get_level_name()}",
        "versions": ", ".join(versions),
        "date": date.today().isoformat(),
    }
