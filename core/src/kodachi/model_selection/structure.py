"""Detects the structure in a table that would inflate the scores of a random split.

Groups and times determine only the split, so they are inferred from all rows, as strata are. The
identifiers to exclude from the features are inferred from the training rows alone.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal

import attrs
import numpy as np
import polars as pl
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from kodachi.arrays import Indices
from kodachi.data.frames import get_column, is_text
from kodachi.data.roles import ColumnRoles
from kodachi.errors import SettingError, format_names, warn
from kodachi.model_selection.copy_detection import Copies, find_copies
from kodachi.model_selection.key_detection import (
    encode_key,
    find_key,
    has_id_name,
    is_row_identifier,
)
from kodachi.model_selection.records import Structure, StructureCodes
from kodachi.model_selection.series_detection import find_time_axis, has_time_name
from kodachi.model_selection.target_agreement import TargetAgreement, pair_equal_rows

type Detector = Literal["copies", "key", "time", "identifier"]

DETECTORS: tuple[Detector, ...] = ("copies", "key", "time", "identifier")

# Inferred codes are columns of the study's rows, so they reach every fit as `group` and `time` do.
GROUP_COLUMN = "__kodachi_group__"
TIME_COLUMN = "__kodachi_time__"

_MIN_ROWS = 20
_OVERRIDE_HINT = "To override this, set `detect`."


def resolve_detectors(detect: bool | str | Iterable[str]) -> tuple[Detector, ...]:
    """Return the detectors that the `detect` argument of `Study` enables."""
    if isinstance(detect, bool):
        return DETECTORS if detect else ()
    names = (
        list(detect) if isinstance(detect, Iterable) and not isinstance(detect, str) else [detect]
    )
    if any(name not in DETECTORS for name in names):
        raise SettingError(
            f"`detect` takes any of {format_names(DETECTORS)}, or False for none; got {detect!r}."
        )
    return tuple(name for name in DETECTORS if name in names)


def detect_structure(
    rows: pl.DataFrame, roles: ColumnRoles, target: TargetAgreement, detectors: Collection[Detector]
) -> tuple[Structure, StructureCodes]:
    """Infer the groups and the times to split `rows` by, with one warning for each decision."""
    structure, groups, time = Structure(), None, None
    if rows.height < _MIN_ROWS:
        return structure, StructureCodes()
    columns, row_indices = _get_feature_columns(rows, roles), np.arange(rows.height)
    explicit_groups = roles.get_groups(rows)
    copies = find_copies(columns, target) if "copies" in detectors else None
    # Copies agree on the target, which would make any column look like a key or a time.
    distinct_rows = row_indices if copies is None else np.unique(copies.originals)
    detects_time = "time" in detectors and roles.time is None and roles.group is None
    if detects_time and (axis := find_time_axis(columns, target, distinct_rows)):
        time = pl.Series(axis.times).rank("dense").to_numpy().astype(np.int64)
        structure = attrs.evolve(structure, time=axis.columns)
        warn(
            f"The target is a time series in {format_names(axis.columns)}, so the latest rows are "
            f"held out. {_OVERRIDE_HINT}"
        )
    if "key" in detectors and roles.group is None and len(columns) > 1:
        # Forecasting for known entities is legitimate, unless their targets never change.
        is_forecast = time is not None or roles.time is not None
        candidates = {
            name: values
            for name, values in columns.items()
            if name not in (*structure.time, roles.time)
        }
        if key := _find_key_among_copies(candidates, target, copies, is_forecast=is_forecast):
            groups = _merge_groups(encode_key(columns[key]))
            structure = attrs.evolve(structure, key=key, excluded=(key,))
            warn(
                f"Rows with the same {key!r} have similar targets, so each {key!r} stays on one "
                f"side of every split and is not a feature. {_OVERRIDE_HINT}"
            )
    known_groups = explicit_groups if groups is None else groups
    if copies is not None and copies.spans_groups(known_groups):
        known_codes = [] if known_groups is None else [known_groups]
        groups = _merge_groups(copies.originals, *known_codes)
        structure = attrs.evolve(structure, has_copies=True)
        names = copies.varying_columns
        warn(
            f"{rows.height - len(distinct_rows):,} of {rows.height:,} rows are copies of another "
            f"row{f', apart from {format_names(names)}' if names else ''}, so copies stay on one "
            f"side of every split. {_OVERRIDE_HINT}"
        )
    return structure, StructureCodes(groups, time)


def exclude_identifiers(
    train: pl.DataFrame, roles: ColumnRoles, structure: Structure, train_fraction: float
) -> Structure:
    """Add the row identifiers of `train`, to which `structure` is applied, to `excluded`."""
    columns = _get_feature_columns(train, roles)
    row_subsets: list[Indices | slice] = [slice(None)]
    if structure.has_copies:  # copies may share their original's identifier
        row_subsets.append(np.sort(np.unique(train[GROUP_COLUMN], return_index=True)[1]))
    reasons = {
        name: f"identifies the rows, so it is not a feature. {_OVERRIDE_HINT}"
        for name, values in columns.items()
        if not (name == roles.time or has_time_name(name))
        and any(is_row_identifier(name, values[rows], train_fraction) for rows in row_subsets)
    }
    for name in structure.time:
        if is_text(columns[name].dtype):  # every later time would be an unseen category
            reasons[name] = "holds times as text, so it is not a feature. Parse it to use it."
    if not reasons or len(reasons) == len(columns):
        return structure
    for name, reason in reasons.items():
        warn(f"Column {name!r} {reason}")
    return attrs.evolve(structure, excluded=(*structure.excluded, *reasons))


def apply_structure(
    rows: pl.DataFrame, roles: ColumnRoles, structure: Structure, codes: StructureCodes
) -> tuple[pl.DataFrame, ColumnRoles]:
    """Return `rows` with a column for each array of `codes`, and the roles that refer to them."""
    arrays = {GROUP_COLUMN: codes.groups, TIME_COLUMN: codes.time}
    added = [pl.Series(name, array) for name, array in arrays.items() if array is not None]
    replaced_group = [roles.group] if roles.group and codes.groups is not None else []
    ignore = (*roles.ignore, *structure.excluded, *replaced_group, *(each.name for each in added))
    group = roles.group if codes.groups is None else GROUP_COLUMN
    time = roles.time if codes.time is None else TIME_COLUMN
    return rows.hstack(added), attrs.evolve(roles, ignore=ignore, group=group, time=time)


def get_split_columns(roles: ColumnRoles, structure: Structure) -> tuple[str | None, str | None]:
    """Return the explicit or inferred group column and time column, if each is one column."""
    inferred_time = structure.time[0] if len(structure.time) == 1 else None
    return roles.group or structure.key, roles.time or inferred_time


def describe_structure(roles: ColumnRoles, structure: Structure) -> str:
    """Return the clauses of `Study.procedure` for the explicit `roles` and the inferred ones."""
    time_names = [roles.time] if roles.time else structure.time
    key = roles.group or structure.key
    identifiers = [name for name in structure.excluded if name not in (key, roles.time)]
    clauses = (
        time_names and f", the latest by {format_names(time_names)}",
        key and f", with each {key!r} on one side",
        structure.has_copies and ", with the copies of a row on one side",
        identifiers and f", without {format_names(identifiers)}",
    )
    return "".join(clause for clause in clauses if isinstance(clause, str))


def _get_feature_columns(rows: pl.DataFrame, roles: ColumnRoles) -> dict[str, pl.Series]:
    return {name: get_column(rows, name) for name in roles.get_feature_names(rows)}


def _find_key_among_copies(
    columns: Mapping[str, pl.Series],
    target: TargetAgreement,
    copies: Copies | None,
    *,
    is_forecast: bool,
) -> str | None:
    if copies is None:
        return find_key(columns, target, require_constant=is_forecast)
    rows = np.unique(copies.originals)
    distinct_columns = {name: values[rows] for name, values in columns.items()}
    key = find_key(distinct_columns, target.take(rows), require_constant=is_forecast)
    if key is None and copies.varying_columns:
        # An entity's rows are copies of each other if they differ only in, say, the visit number.
        named_columns = {name: values for name, values in columns.items() if has_id_name(name)}
        return find_key(named_columns, target, require_constant=is_forecast)
    return key


def _merge_groups(*groupings: Indices) -> Indices:
    """Return the connected components of rows that share a code, numbered by their first row."""
    labels, n_rows = groupings[0], len(groupings[0])
    if len(groupings) > 1:
        first, second = np.hstack([pair_equal_rows(codes) for codes in groupings])
        graph = coo_array((np.ones(len(first), np.bool_), (first, second)), (n_rows, n_rows))
        labels = connected_components(graph, directed=False)[1].astype(np.int64)
    _, first_rows, codes = np.unique(labels, return_index=True, return_inverse=True)
    return first_rows[codes]
