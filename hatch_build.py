"""Hatch build hook: compiles the built-in kernels for a portable CPU level, into the wheel."""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGED_DIRECTORY = "kodachi/compiling/packaged"
TARGETS_MODULE = "core/src/kodachi/compiling/targets.py"
UNUSED_DEPENDENCIES = ("matplotlib",)  # slow to install, and compilation draws no plot


class KernelBuildHook(BuildHookInterface):
    """Adds the kernels to a wheel. Any that it cannot compile are compiled on first use."""

    def dependencies(self):
        if not is_enabled():
            return []
        requirements = self.metadata.core.dependencies
        return [line for line in requirements if not line.startswith(UNUSED_DEPENDENCIES)]

    def initialize(self, version, build_data):
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="kodachi-build-")
        if version == "editable" or not is_enabled():
            return
        directory = Path(self._temporary_directory.name)
        try:
            self._compile_kernels(directory)
        except (ImportError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Some kernels will be compiled on first use: {error}")
        # Inlined functions are omitted, since the machine code of their callers contains them.
        for path in sorted(directory.glob("cache/*.code")):
            build_data["force_include"][str(path)] = f"{PACKAGED_DIRECTORY}/{path.name}"

    def finalize(self, version, build_data, artifact_path):
        self._temporary_directory.cleanup()

    def _compile_kernels(self, directory):
        """Run `kodachi compile` from the source tree, with `directory / "cache"` as its cache."""
        from llvmlite import binding  # absent until `dependencies` are installed

        targets = runpy.run_path(str(Path(self.root, TARGETS_MODULE)))
        portable = targets["get_portable_target"]()
        host = targets["CpuTarget"]("host", binding.get_host_cpu_features().flatten())
        if not host.can_run(portable):
            raise RuntimeError(f"this CPU cannot run code for {portable.name}")
        self._write_metadata(directory / "kodachi.dist-info")
        sources = [Path(self.root, package).parent for package in self.build_config.packages]
        # The installer's own PYTHONPATH may provide the build's dependencies.
        search_path = [directory, *sources, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {
            name: value
            for name, value in os.environ.items()
            if name == "KODACHI_THREADS" or not name.startswith(("KODACHI_", "NUMBA_"))
        }
        environment |= {
            "PYTHONPATH": os.pathsep.join(map(str, search_path)),
            "KODACHI_AUTOLOAD": "0",
            "KODACHI_CACHE": str(directory / "cache"),
            "NUMBA_CPU_NAME": portable.name,
            "NUMBA_CPU_FEATURES": portable.features,
        }
        command = [sys.executable, "-m", "kodachi", "compile"]
        subprocess.run(command, cwd=directory, env=environment, check=True)

    def _write_metadata(self, directory):
        """Write the files through which the registry finds the plugins before installation."""
        entry_points = self.metadata.core.entry_points["kodachi"]
        lines = [f"{name} = {module}" for name, module in entry_points.items()]
        directory.mkdir()
        (directory / "METADATA").write_text(f"Name: kodachi\nVersion: {self.metadata.version}\n")
        (directory / "entry_points.txt").write_text("\n".join(["[kodachi]", *lines]))


def is_enabled():
    return os.environ.get("KODACHI_PACKAGED_KERNELS") != "0"
