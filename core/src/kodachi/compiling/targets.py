"""The CPUs that kernels are compiled for: the host's, and the portable level of the wheel."""

import platform
from typing import NamedTuple

_X86_64_V3_FEATURES = (
    "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,"
    "+ssse3,+xsave"
)


class CpuTarget(NamedTuple):
    """An LLVM CPU name, and its comma-separated features with a sign each."""

    name: str
    features: str

    def can_run(self, other: CpuTarget) -> bool:
        """Return whether this CPU has every feature that code for `other` may use."""
        return set(other.features.split(",")) <= {"", *self.features.split(",")}


def get_portable_target() -> CpuTarget:
    """Return the target of the packaged kernels on this architecture."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        return CpuTarget("x86-64-v3", _X86_64_V3_FEATURES)
    return CpuTarget("generic", "")
