import pytest

from kodachi.reading import csv_reader


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a file and returns its path."""

    def write_content(content, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write_content


@pytest.fixture
def small_blocks(monkeypatch):
    """Shrink the block size so that a small file spans many blocks."""
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", 500)
