"""The instruction sets that kernels are compiled for, and which of them this processor has."""

import ctypes
import platform
from dataclasses import dataclass
from typing import Literal

import llvmlite.binding as llvm

from noria.base.errors import NoriaError


@dataclass(frozen=True)
class Target:
    """An instruction set that LLVM compiles kernels for."""

    triple: str
    cpu: str
    features: str
    dot: Literal["avx2", "vnni", "sdot", "portable"]
    """How bytes are multiplied and summed."""
    vector_bits: int = 256
    """The widest vectors that a kernel may ask for."""

    @property
    def is_x86(self) -> bool:
        return self.triple == _X86


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

AVX2 = Target(_X86, "x86-64-v3", "", "avx2")
AVX_VNNI = Target(_X86, "x86-64-v3", "+avxvnni", "vnni")
AVX512_VNNI = Target(_X86, "x86-64-v4", "+avx512vnni", "vnni", 512)
NEON = Target(_ARM, "generic", "+neon", "portable")
NEON_DOT = Target(_ARM, "generic", "+neon,+dotprod", "sdot")

_V3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_X86_NEEDS = {AVX512_VNNI: (*_V3, *_V4, "avx512vnni"), AVX_VNNI: (*_V3, "avxvnni"), AVX2: _V3}
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def host_targets() -> list[Target]:
    """The targets that this processor can run, fastest first."""
    machine = platform.machine()
    if machine == "aarch64":
        has_dot = ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP
        return [NEON_DOT, NEON] if has_dot else [NEON]
    features = llvm.get_host_cpu_features() if machine == "x86_64" else {}
    targets = [target for target, needs in _X86_NEEDS.items() if all(map(features.get, needs))]
    if not targets:
        raise NoriaError(
            f"noria's CPU kernels need x86-64 with AVX2, or 64-bit Arm, and this {machine} "
            "processor is neither. In a virtual machine, choose the host's processor type."
        )
    return targets
