"""Serialization of a study's records to the JSON and safetensors files of docs/run-folders.md."""

import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import cattrs
import numpy as np
import safetensors.numpy
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn

from kodachi.arrays import AnyArray, Bytes, Indices
from kodachi.data import Label
from kodachi.data.roles import ColumnRoles
from kodachi.errors import SettingError, StudyError
from kodachi.model_selection.records import (
    ComponentKey,
    FoldResult,
    HoldoutEvaluation,
    HoldoutPredictions,
    LeaderboardEntry,
    Ranking,
    Score,
    SplitConfig,
    Structure,
    StructureCodes,
    StudyManifest,
    StudySplit,
    Threshold,
)
from kodachi.protocols import Fold
from kodachi.runtime import write_atomically

FORMAT_NAME = "kodachi run"
FORMAT_VERSION = 2

_VERSION_1_RECALL_RULE = re.compile(r"recall at least ([\d.e-]+)(, with .*)?")

_CORRUPT_FILE_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    TypeError,
    ExceptionGroup,
    safetensors.SafetensorError,
)


@attrs.frozen
class Selection:
    """Points to the evaluation that `Study.finalize` returned last."""

    evaluation_number: int


@attrs.frozen
class _FoldMetadata:
    seconds: float
    warnings: tuple[str, ...]
    kodachi_version: str


# Field name -> stored key. Fields may be renamed; the keys are the file format and never change.
STORED_KEYS: Mapping[type, Mapping[str, str]] = {
    ColumnRoles: {
        "target": "target",
        "task": "task",
        "positive": "positive",
        "encoding_version": "encoding",
        "weight": "weight",
        "exposure": "exposure",
        "ignore": "ignore",
        "group": "group",
        "time": "time",
    },
    SplitConfig: {
        "roles": "roles",
        "test": "test",
        "cv": "cv",
        "seed": "seed",
        "detectors": "detect",
    },
    Structure: {"has_copies": "copies", "key": "key", "time": "time", "excluded": "excluded"},
    StudyManifest: {
        "config": "settings",
        "n_rows": "n_rows",
        "column_hashes": "fingerprints",
        "notes": "notes",
        "structure": "structure",
        "source": "source",
    },
    _FoldMetadata: {"seconds": "seconds", "warnings": "warnings", "kodachi_version": "release"},
    ComponentKey: {"name": "name", "description": "description", "component_hash": "identity"},
    LeaderboardEntry: {
        "model": "model",
        "complexity": "complexity",
        "error": "error",
        "mean_scores": "means",
        "fold_scores": "fold_scores",
        "std_error": "std_error",
        "train_score": "train",
        "gap": "gap",
        "gap_low": "gap_low",
        "gap_high": "gap_high",
        "seconds": "seconds",
        "stopped_after": "stopped_after",
    },
    Ranking: {"metrics": "metrics", "better": "better", "entries": "standings", "notes": "notes"},
    Threshold: {
        "value": "value",
        "rule": "rule",
        "recall": "recall",
        "precision": "precision",
        "false_alarms": "false_alarms",
        "negatives": "negatives",
        "price": "price",
        "min_recall": "min_recall",
    },
    Score: {
        "metric": "metric",
        "value": "value",
        "low": "low",
        "high": "high",
        "baseline": "baseline",
        "method": "method",
        "reason": "reason",
        "better": "better",
        "gain_low": "gain_low",
        "gain_high": "gain_high",
    },
    HoldoutEvaluation: {
        "number": "number",
        "time": "time",
        "model": "model",
        "threshold": "threshold",
        "reason": "reason",
        "board_number": "board",
        "classes": "classes",
        "positive": "positive",
        "scores": "scores",
        "coverage": "coverage",
        "notes": "notes",
    },
    HoldoutPredictions: {
        "truth": "truth",
        "outputs": "outputs",
        "baseline_outputs": "baseline",
        "labels": "labels",
        "bounds": "bounds",
        "baseline_bounds": "baseline_bounds",
        "weights": "weights",
        "exposure": "exposure",
        "groups": "groups",
        "time": "time",
    },
    Selection: {"evaluation_number": "opening"},
}


def write_record(path: Path, record: object) -> None:
    """Write `record` as strict JSON, with the format name and version."""
    header = {"format": FORMAT_NAME, "version": FORMAT_VERSION}
    content = header | _build_converter().unstructure(record)
    try:
        text = json.dumps(content, indent=1, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise SettingError(
            f"A run directory stores only plain JSON, including `source`: {error}."
        ) from None
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def read_record[Record](path: Path, record_type: type[Record]) -> Record:
    with _translate_read_errors(path):
        content = json.loads(path.read_bytes())
        if content["version"] > FORMAT_VERSION:
            raise StudyError(
                f"{path} has format version {content['version']}, and this release reads up to "
                f"version {FORMAT_VERSION}. Upgrade kodachi to read it."
            )
        if content["version"] == 1:
            _migrate_from_version_1(content, record_type)
        return _build_converter().structure(content, record_type)


def _migrate_from_version_1(content: dict[str, Any], record_type: type) -> None:
    """Add the keys of version 2, with the values that preserve the behavior of version 1."""
    if record_type is StudyManifest:
        settings = content["settings"]
        settings["detect"] = None
        settings["roles"]["encoding"] = 1
        time = settings["roles"]["time"]  # it was not a feature in version 1
        content["structure"] = {"excluded": [] if time is None else [time]}
    elif record_type is HoldoutEvaluation and (threshold := content["threshold"]):
        match = _VERSION_1_RECALL_RULE.fullmatch(threshold["rule"])
        threshold["min_recall"] = match and float(match[1])


def write_split(path: Path, split: StudySplit, n_rows: int) -> None:
    """Write each set of row indices as a bit mask, and the inferred codes."""
    masks = {"train": _pack_mask(split.train, n_rows), "test": _pack_mask(split.test, n_rows)}
    for number, fold in enumerate(split.folds, 1):
        masks[f"fold {number}"] = np.stack([_pack_mask(side, len(split.train)) for side in fold])
    codes = {"groups": split.codes.groups, "time": split.codes.time}
    _write_arrays(path, masks | {key: array for key, array in codes.items() if array is not None})


def read_split(path: Path, n_rows: int) -> StudySplit:
    with _translate_read_errors(path):
        masks = safetensors.numpy.load_file(path)
        codes = masks.pop("groups", None), masks.pop("time", None)
        if any(array is not None and array.shape != (n_rows,) for array in codes):
            raise ValueError(f"the group or time codes do not have {n_rows} rows")
        train, test = _unpack_fold(masks["train"], masks["test"], n_rows)
        fold_masks = [masks[f"fold {number}"] for number in range(1, len(masks) - 1)]
        folds = tuple(_unpack_fold(mask[0], mask[1], len(train)) for mask in fold_masks)
        return StudySplit(train, test, folds, StructureCodes(*codes))


def write_fold_result(path: Path, result: FoldResult) -> None:
    metadata = _FoldMetadata(result.seconds, result.warnings, result.kodachi_version)
    arrays = {"held_out": result.validation_outputs, "train": result.train_outputs}
    _write_arrays(path, arrays, {"fit": json.dumps(_build_converter().unstructure(metadata))})


def read_fold_result(path: Path) -> FoldResult | None:
    """Return None if the file is missing or corrupt, so that the fold is fitted again."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            content = json.loads(file.metadata()["fit"])
            metadata = _build_converter().structure(content, _FoldMetadata)
            outputs = file.get_tensor("held_out"), file.get_tensor("train")
    except _CORRUPT_FILE_ERRORS:
        return None
    return FoldResult(*outputs, metadata.seconds, metadata.warnings, metadata.kodachi_version)


def write_holdout_predictions(path: Path, predictions: HoldoutPredictions) -> None:
    keys = STORED_KEYS[HoldoutPredictions]
    arrays = attrs.asdict(predictions, recurse=False, filter=lambda _, array: array is not None)
    _write_arrays(path, {keys[field]: array for field, array in arrays.items()})


def read_holdout_predictions(path: Path) -> HoldoutPredictions:
    fields = {key: field for field, key in STORED_KEYS[HoldoutPredictions].items()}
    with _translate_read_errors(path):
        arrays = safetensors.numpy.load_file(path)
        return HoldoutPredictions(**{fields[key]: array for key, array in arrays.items()})


@functools.cache
def _build_converter() -> cattrs.Converter:
    converter = cattrs.Converter()
    # JSON has no NaN or infinity. They are written as strings, which `float` parses back.
    converter.register_unstructure_hook(float, lambda x: float(x) if math.isfinite(x) else str(x))
    converter.register_structure_hook_func(lambda hint: hint == Label | None, lambda x, _: x)
    converter.register_unstructure_hook_factory(
        STORED_KEYS.__contains__,
        lambda cls: make_dict_unstructure_fn(cls, converter, **_build_key_overrides(cls)),
    )
    converter.register_structure_hook_factory(
        STORED_KEYS.__contains__,
        lambda cls: make_dict_structure_fn(cls, converter, **_build_key_overrides(cls)),
    )
    return converter


def _build_key_overrides(record_type: type) -> dict[str, Any]:
    """Raise `KeyError` for a field without a stored key, instead of storing it by field name."""
    keys = STORED_KEYS[record_type]
    return {name: cattrs.override(rename=keys[name]) for name in attrs.fields_dict(record_type)}


def _write_arrays(
    path: Path, arrays: Mapping[str, AnyArray], metadata: dict[str, str] | None = None
) -> None:
    contiguous_arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(contiguous_arrays, metadata))


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except _CORRUPT_FILE_ERRORS as error:
        raise StudyError(
            f"{path} is missing or corrupt ({error}). Restore it, or start a new run directory."
        ) from error


def _pack_mask(row_indices: Indices, n_rows: int) -> Bytes:
    return np.packbits(np.bincount(row_indices, minlength=n_rows) > 0)


def _unpack_fold(train_mask: Bytes, held_out_mask: Bytes, n_rows: int) -> Fold:
    if (train_mask & held_out_mask).any():
        raise ValueError("the training and held-out rows overlap")
    if not (train_mask.any() and held_out_mask.any()):
        raise ValueError("one side of a split is empty")
    masks = train_mask, held_out_mask
    return Fold(*(np.flatnonzero(np.unpackbits(mask, count=n_rows)) for mask in masks))
