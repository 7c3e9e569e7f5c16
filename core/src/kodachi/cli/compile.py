"""`kodachi compile`."""

import tempfile

from kodachi.cli.options import BlockOption, PluginOption
from kodachi.cli.terminal import print_stdout
from kodachi.errors import CompileError, SettingError
lazy from kodachi.compiling.cache import get_cache_directory
lazy from kodachi.plugins import configure
lazy from kodachi.precompiling import list_steps, run_steps
lazy from kodachi.runtime import Context


def compile_kernels(plugin: PluginOption = None, block: BlockOption = None) -> None:
    """Compile the kernels of every component for this CPU, into the cache."""
    configure(files=plugin or (), block=block or ())
    directory = get_cache_directory()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise SettingError(
            f"Cannot write to the cache directory {directory}: {error.strerror}. "
            "Set KODACHI_CACHE to a writable directory."
        ) from None
    if failures := run_steps(list_steps(), Context()):
        raise CompileError(f"Some kernels are not compiled, because of {'; '.join(failures)}")
    print_stdout(f"The kernels are compiled, in {directory}.")
