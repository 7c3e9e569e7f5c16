"""Reading and writing tabular files.

`reader` opens a file as a `Source` of row blocks, using the reader for its format.
`table_detection` finds the data rows, and `type_inference` converts them with `value_parsers`.
"""

from kodachi.reading.column_names import find_column
from kodachi.reading.options import ReadOptions, ValueFormats
from kodachi.reading.reader import Table, kept_columns, read, read_batches, read_table
from kodachi.reading.writer import write_batches

__all__ = [
    "ReadOptions",
    "Table",
    "ValueFormats",
    "find_column",
    "kept_columns",
    "read",
    "read_batches",
    "read_table",
    "write_batches",
]
