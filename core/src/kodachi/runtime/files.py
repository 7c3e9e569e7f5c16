"""Atomic file writes."""

import errno
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Write a file through a temporary one, which is synced and renamed if the block succeeds.

    Args:
        path: The destination. It keeps its file mode, and is unchanged if the block raises.

    Yields:
        The temporary path to write to, in the same directory.

    Raises:
        FileNotFoundError: If the parent directory of `path` does not exist.

    Examples:
        >>> from kodachi.runtime import write_atomically
        >>> with write_atomically("penguins.parquet") as temporary_path:
        ...     penguins.write_parquet(temporary_path)
    """
    destination = Path(path).resolve()
    if not destination.parent.is_dir():  # otherwise the error would name the temporary path
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(destination.parent))
    temporary_path = destination.with_name(f".{uuid.uuid4().hex}{destination.suffix}")
    mode = stat.S_IMODE(destination.stat().st_mode) if destination.exists() else None
    try:
        if mode is not None:
            temporary_path.touch(0o600)  # so that the content is never more exposed than before
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if mode is not None:
            temporary_path.chmod(mode)
        temporary_path.replace(destination)
    finally:
        temporary_path.unlink(missing_ok=True)
