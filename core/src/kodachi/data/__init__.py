"""Conversion of frames to arrays: the schema, the encoding and the training `Dataset`."""

from kodachi.data.columns import Column, ColumnKind
from kodachi.data.dataset import Dataset, Schema
from kodachi.data.features import ColumnTable, Features, copy_column, copy_tile, read_cell
from kodachi.data.frames import FrameLike, as_frame, build_frame
from kodachi.data.scaling import (
    DesignMatrix,
    Scaling,
    ScalingParams,
    copy_category_indices,
    scale_column,
)
from kodachi.data.spellings import normalize_text, normalize_value
from kodachi.data.target import Label, Target, Task

__all__ = [
    "Column",
    "ColumnKind",
    "ColumnTable",
    "Dataset",
    "DesignMatrix",
    "Features",
    "FrameLike",
    "Label",
    "Scaling",
    "ScalingParams",
    "Schema",
    "Target",
    "Task",
    "as_frame",
    "build_frame",
    "copy_category_indices",
    "copy_column",
    "copy_tile",
    "normalize_text",
    "normalize_value",
    "read_cell",
    "scale_column",
]
