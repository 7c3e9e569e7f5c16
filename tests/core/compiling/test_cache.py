import io
import os
import shutil
import subprocess
import sys

import pytest

from kodachi.compiling import cache, dispatcher, inline, kernel
from kodachi.compiling.targets import CpuTarget, get_portable_target

PROGRAM = """
import helpers
from kodachi.compiling import kernel

@kernel
def compute_result(x):
    return helpers.scale_value(x)

print(compute_result(1), sum(compute_result.numba_object.stats.cache_hits.values()))
"""
HELPERS = "FACTOR = {}\ndef scale_value(x):\n    return x * FACTOR\n"


def start_program(working_directory, cache):
    environment = os.environ | {"KODACHI_CACHE": str(cache)}
    command = [sys.executable, "-B", "-c", PROGRAM]
    return subprocess.Popen(
        command, cwd=working_directory, env=environment, stdout=subprocess.PIPE, text=True
    )


def read_output(process):
    return process.communicate()[0].split()


def test_cache_is_shared_by_processes_and_invalidated_by_callee_edits(tmp_path):
    cache = tmp_path / "cache"
    (tmp_path / "helpers.py").write_text(HELPERS.format(2))
    processes = [start_program(tmp_path, cache) for _ in range(3)]
    assert [read_output(process)[0] for process in processes] == ["2"] * 3
    assert read_output(start_program(tmp_path, cache)) == ["2", "1"]
    (tmp_path / "helpers.py").write_text(HELPERS.format(3))
    assert read_output(start_program(tmp_path, cache)) == ["3", "0"]


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KODACHI_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def is_loaded_from_cache():
    """Call a new `Kernel` of a fixed function, and return whether it was not compiled."""
    increment = kernel(lambda x: x + 1)
    assert increment(1) == 2
    return bool(increment.numba_object.stats.cache_hits)


DAMAGE_FUNCTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:100],
    "zeroed block": lambda content: content[:512] + bytes(1024) + content[1536:],
    "changed byte": lambda content: content[:700] + bytes([content[700] ^ 1]) + content[701:],
}


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS.values(), ids=DAMAGE_FUNCTIONS)
def test_damaged_file_is_recompiled_and_replaced(cache_directory, damage):
    is_loaded_from_cache()
    (path,) = cache_directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [is_loaded_from_cache(), is_loaded_from_cache()] == [False, True]


def test_file_is_invalid_under_another_key(tmp_path):
    cache.write_entry(tmp_path / "first", b"payload")
    assert cache.read_entry(tmp_path / "first") == b"payload"
    assert cache.read_entry((tmp_path / "first").rename(tmp_path / "second")) is None


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission modes")
@pytest.mark.parametrize("pattern", ["cache", "cache/*"])
@pytest.mark.parametrize("mode", [0o777, 0o770])
def test_cache_that_others_can_write_is_not_loaded(cache_directory, pattern, mode):
    is_loaded_from_cache()
    (path,) = cache_directory.parent.glob(pattern)
    path.chmod(mode)
    assert [is_loaded_from_cache(), is_loaded_from_cache()] == [False, True]


def test_kernel_runs_with_unwritable_cache(cache_directory):
    cache_directory.touch()
    assert [is_loaded_from_cache(), is_loaded_from_cache()] == [False, False]


def test_cached_inline_function_links_into_new_caller(cache_directory):
    def halve_even(x):
        if x % 2:
            raise ValueError("odd", x)
        return x // 2

    first, second = (inline(halve_even, allocates=True) for _ in range(2))
    assert kernel(lambda x: first(x))(4) == 2
    caller = kernel(lambda x: second(x) + 1)
    assert caller(4) == 3
    assert second.numba_object.stats.cache_hits
    with pytest.raises(ValueError, match=r"'odd', 3"):
        caller(3)


@pytest.fixture
def packaged_file(cache_directory, tmp_path, monkeypatch):
    """Package a kernel under the portable target's key, and leave the user's cache empty."""
    portable = get_portable_target()
    monkeypatch.setattr(cache, "PACKAGED_DIRECTORY", tmp_path / "packaged")
    monkeypatch.setattr(dispatcher, "_get_cpu_target", lambda _: portable)
    is_loaded_from_cache()
    shutil.move(cache_directory, cache.PACKAGED_DIRECTORY)
    host = CpuTarget("host", f"{portable.features},+extra")
    monkeypatch.setattr(dispatcher, "_get_cpu_target", lambda _: host)
    (path,) = cache.PACKAGED_DIRECTORY.iterdir()
    return path


def test_packaged_kernel_is_loaded_without_writing_cache(packaged_file, cache_directory):
    assert is_loaded_from_cache()
    assert not cache_directory.exists()


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS.values(), ids=DAMAGE_FUNCTIONS)
def test_damaged_packaged_kernel_is_recompiled(packaged_file, damage):
    packaged_file.write_bytes(damage(packaged_file.read_bytes()))
    assert [is_loaded_from_cache(), is_loaded_from_cache()] == [False, True]


def test_packaged_kernel_of_other_numba_version_is_recompiled(packaged_file, monkeypatch):
    monkeypatch.setattr("numba.__version__", "0.0.0")
    monkeypatch.setattr(
        dispatcher, "_describe_toolchain", dispatcher._describe_toolchain.__wrapped__
    )
    assert not is_loaded_from_cache()


@pytest.mark.skipif(not get_portable_target().features, reason="every CPU has the portable level")
def test_packaged_kernel_is_recompiled_on_older_cpu(packaged_file, monkeypatch):
    host = CpuTarget("host", get_portable_target().features.replace("+avx2", "-avx2"))
    monkeypatch.setattr(dispatcher, "_get_cpu_target", lambda _: host)
    assert not is_loaded_from_cache()


def test_environment_variable_disables_packaged_kernels(packaged_file, monkeypatch):
    monkeypatch.setenv("KODACHI_PACKAGED_KERNELS", "0")
    assert not is_loaded_from_cache()


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_compilation_shows_progress_bar_on_terminal(cache_directory, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    first, second = inline(lambda x: x + 1), inline(lambda x: x + 2)

    def add_both(x):
        return first(x) + second(x)

    kernel(add_both)(1)
    output = sys.stderr.getvalue()
    assert "[######--------------] Compiling add_both (first use only): 1 of 3" in output
    assert output.endswith("\r\x1b[K")
    kernel(add_both)(1)
    assert sys.stderr.getvalue() == output
