"""Creates a study's train/test split and folds, or restores them from its run directory."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import NamedTuple, cast

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import Indices
from kodachi.data.columns import infer_column_kind
from kodachi.data.frames import get_column
from kodachi.data.roles import ColumnRoles
from kodachi.errors import SettingError, StudyError, capture_warnings, format_names, warn
from kodachi.limits import MAX_FOLDS
from kodachi.model_selection.cross_validation import deduplicate_messages
from kodachi.model_selection.hashing import hash_columns
from kodachi.model_selection.records import (
    SplitConfig,
    Structure,
    StructureCodes,
    StudyManifest,
    StudySplit,
)
from kodachi.model_selection.run_store import DirectoryRunStore
from kodachi.model_selection.structure import (
    Detector,
    apply_structure,
    detect_structure,
    exclude_identifiers,
)
from kodachi.model_selection.target_agreement import TargetAgreement
from kodachi.plugins import describe_component, registry, resolve_component
from kodachi.protocols import Json, Resampler, Rows
from kodachi.resampling import (
    Grouped,
    Holdout,
    KFold,
    Repeated,
    Stratified,
    TimeOrdered,
    split_with_validation,
)
from kodachi.runtime import Context

_DEFAULT_N_FOLDS = 10
_FRACTION_TOLERANCE = 1e-9


class StudyParams(NamedTuple):
    """The arguments of `Study`, before they are resolved against the data."""

    roles: ColumnRoles
    test: float | Resampler | str
    cv: int | Resampler | str | None
    validation: float | None
    detectors: tuple[Detector, ...]
    seed: int
    source: Json


class SplitData(NamedTuple):
    manifest: StudyManifest
    split: StudySplit
    rows: pl.DataFrame
    """The usable rows, which `split` indexes."""


def create_split(
    frame: pl.DataFrame, params: StudyParams, store: DirectoryRunStore | None
) -> SplitData:
    """Split `frame`, or restore the split if `store` already holds the same study."""
    if store is None or not store.is_started:
        with capture_warnings() as warning_messages:
            rows = params.roles.select_usable_rows(frame)
            config, structure, split = _split_table(rows, params)
        column_hashes = hash_columns(rows, config.roles.ignore) if store else {}
        notes = deduplicate_messages(warning_messages)
        manifest = StudyManifest(
            config, rows.height, column_hashes, notes, structure, params.source
        )
        if store is None or store.initialize(manifest, split):
            return SplitData(manifest, split, rows)
    _check_config_matches(store, frame, params)
    return restore_split(frame, store)


def restore_split(frame: pl.DataFrame, store: DirectoryRunStore) -> SplitData:
    """Load the split from `store`, after checking that `frame` has the same data."""
    manifest = store.load_manifest()
    roles = manifest.config.roles
    with capture_warnings():  # they are already in `manifest.notes`
        rows = roles.select_usable_rows(frame)
    column_hashes = hash_columns(rows, roles.ignore)
    changes = _describe_column_changes(manifest.column_hashes, column_hashes)
    if rows.height != manifest.n_rows:
        changes = f"{rows.height:,} usable rows instead of {manifest.n_rows:,}"
    if changes:
        raise StudyError(
            f"The data has changed since {store.path} was created ({changes}). "
            "Pass the same data, or start a new run directory."
        )
    if list(column_hashes) != list(manifest.column_hashes):
        # Restore the column order, which affects a model's random feature sampling.
        names = (*manifest.column_hashes, *roles.ignore)
        rows = pl.DataFrame({name: get_column(rows, name) for name in names})
    return SplitData(manifest, store.load_split(manifest.n_rows), rows)


def take_row_metadata(rows: Rows, indices: Indices) -> Rows:
    """Return the classes, groups and times of the rows at `indices`."""
    return Rows(
        len(indices),
        None if rows.classes is None else rows.classes[indices],
        None if rows.groups is None else rows.groups[indices],
        None if rows.time is None else rows.time[indices],
    )


def _resolve_roles(roles: ColumnRoles, rows: pl.DataFrame) -> tuple[ColumnRoles, Rows]:
    """Return `roles` with the task and positive class inferred, and the resamplers' input."""
    # Reject an unsupported dtype once here, instead of once per candidate.
    for name in roles.get_feature_names(rows):
        infer_column_kind(name, get_column(rows, name).dtype)
    target = roles.infer_target(rows)
    truth = target.encode(get_column(rows, target.name))
    positive = None if target.positive is None else target.classes[target.positive]
    ignore = sorted(set(roles.ignore))
    resolved_roles = attrs.evolve(roles, task=target.task, positive=positive, ignore=ignore)
    classes = truth if target.classes else None
    return resolved_roles, Rows(rows.height, classes, roles.get_groups(rows), roles.get_times(rows))


def _resolve_test_resampler(test: float | Resampler | str) -> Resampler:
    if not isinstance(test, Real):
        return resolve_component(registry().resamplers, cast("Resampler | str", test))
    return Holdout(_validate_fraction("test", test, upper_bound=1))


def _resolve_cv_resampler(
    cv: int | Resampler | str | None, validation: float | None, test: Resampler, rows: Rows
) -> Resampler | None:
    if validation is not None:
        if cv not in ("auto", None):
            raise SettingError("Pass `cv` or `validation`, not both.")
        train_fraction = 1 - test.fraction if isinstance(test, Holdout) else 1
        fraction = _validate_fraction("validation", validation, upper_bound=train_fraction)
        return Holdout(fraction / train_fraction)
    spec = _DEFAULT_N_FOLDS if cv == "auto" else cv
    if spec is None:
        return None
    if not isinstance(spec, Real):
        return resolve_component(registry().resamplers, cast("Resampler | str", spec))
    if not (isinstance(spec, Integral) and 2 <= int(spec) <= MAX_FOLDS):
        raise SettingError(
            f"cv must be a number of folds from 2 to {MAX_FOLDS:,}, a resampler or None; "
            f"got {cv!r}. For one validation split, pass `validation`."
        )
    n_folds = int(spec)
    if rows.time is not None:
        return TimeOrdered(n_folds)
    if rows.groups is not None:
        return Grouped(n_folds)
    return KFold(n_folds) if rows.classes is None else Stratified(n_folds)


def _validate_fraction(name: str, value: object, *, upper_bound: float) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < upper_bound - _FRACTION_TOLERANCE):
        raise SettingError(
            f"{name} must be a fraction of all rows, above 0 and below {upper_bound:g}; "
            f"got {value!r}."
        )
    return float(value)


def _split_table(
    rows: pl.DataFrame, params: StudyParams
) -> tuple[SplitConfig, Structure, StudySplit]:
    roles, metadata = _resolve_roles(params.roles, rows)
    test = _resolve_test_resampler(params.test)
    target = roles.infer_target(rows)
    truth = target.encode(get_column(rows, target.name))
    agreement = TargetAgreement.from_truth(truth, is_classification=bool(target.classes))
    # A custom test resampler is an explicit split, which inferred groups and times would reject.
    detectors = params.detectors if isinstance(test, Holdout) else ()
    structure, codes = detect_structure(rows, roles, agreement, detectors)
    cv = _resolve_cv_resampler(params.cv, params.validation, test, _add_codes(metadata, codes))
    if isinstance(cv, TimeOrdered) and metadata.time is None and codes.time is None:
        codes = attrs.evolve(codes, time=np.arange(rows.height))  # the row order is the time
    split = _split_rows(metadata, codes, test, cv, int(params.seed))
    if structure.time and target.classes and np.ptp(truth[split.train]) == 0:
        raise StudyError(
            f"The target is a time series in {format_names(structure.time)}, but only the latest "
            "rows, which are the test set, have a second class. Make `test` smaller, or allow a "
            "random split by setting `detect`."
        )
    if "identifier" in params.detectors:
        extended_rows, extended_roles = apply_structure(rows, roles, structure, codes)
        train, train_fraction = extended_rows[split.train], len(split.train) / rows.height
        structure = exclude_identifiers(train, extended_roles, structure, train_fraction)
    return _build_config(roles, test, cv, params), structure, split


def _build_config(
    roles: ColumnRoles, test: Resampler, cv: Resampler | None, params: StudyParams
) -> SplitConfig:
    descriptions = describe_component(test), describe_component(cv) if cv else None
    return SplitConfig(roles, *descriptions, int(params.seed), params.detectors)


def _add_codes(rows: Rows, codes: StructureCodes, resampler: Resampler | None = None) -> Rows:
    """Return `rows` with the inferred groups and times, where `resampler` is known to use them."""
    uses_time = resampler is None or isinstance(resampler, Holdout | TimeOrdered)
    if codes.time is not None and uses_time:
        rows = rows._replace(time=codes.time)
    if codes.groups is not None and (uses_time or isinstance(resampler, KFold | Repeated)):
        rows = rows._replace(groups=codes.groups)
    return rows


def _split_rows(
    rows: Rows, codes: StructureCodes, test: Resampler, cv: Resampler | None, seed: int
) -> StudySplit:
    test_splits = split_with_validation(test, _add_codes(rows, codes), Context(seed).child(0).seed)
    if len(test_splits) > 1:
        raise SettingError(
            f"`test` must make one split, but {describe_component(test)} makes {len(test_splits)}."
        )
    train_indices, test_indices = test_splits[0]
    if n_dropped := rows.n_rows - len(train_indices) - len(test_indices):
        warn(
            f"Left out {n_dropped:,} of {rows.n_rows:,} rows, to separate the test set from the "
            "training set by both time and group."
        )
    if not cv:
        return StudySplit(train_indices, test_indices, (), codes)
    train_rows = take_row_metadata(_add_codes(rows, codes, cv), train_indices)
    folds = split_with_validation(cv, train_rows, Context(seed).child(1).seed)
    return StudySplit(train_indices, test_indices, tuple(folds), codes)


def _check_config_matches(
    store: DirectoryRunStore, frame: pl.DataFrame, params: StudyParams
) -> None:
    """Compare `params` with the stored ones. Nothing that was inferred is inferred again."""
    manifest = store.load_manifest()
    stored, roles = manifest.config, params.roles
    if roles.target == stored.roles.target and roles.task in (None, stored.roles.task):
        positive = stored.roles.positive if roles.positive is None else roles.positive
        roles = attrs.evolve(roles, task=stored.roles.task, positive=positive)
    with capture_warnings():  # they are already in `manifest.notes`
        roles, metadata = _resolve_roles(roles, roles.select_usable_rows(frame))
    test = _resolve_test_resampler(params.test)
    metadata = _add_codes(metadata, store.load_split(manifest.n_rows).codes)
    cv = _resolve_cv_resampler(params.cv, params.validation, test, metadata)
    requested = _flatten_config(_build_config(roles, test, cv, params))
    for name, stored_value in _flatten_config(stored).items():
        if stored_value != requested[name]:
            raise StudyError(
                f"{store.path} holds a run with {name}={stored_value!r}, not {requested[name]!r}. "
                "Use the same parameters to resume it, or choose another directory."
            )


def _flatten_config(config: SplitConfig) -> dict[str, object]:
    detect = {} if config.detectors is None else {"detect": config.detectors}
    split_params = {"test": config.test, "cv": config.cv, "seed": config.seed}
    return attrs.asdict(config.roles) | detect | split_params


def _describe_column_changes(old_hashes: Mapping[str, str], new_hashes: Mapping[str, str]) -> str:
    """Return the missing, new and modified columns as text, which is empty if there are none."""
    names_by_change = {
        "missing": [name for name in old_hashes if name not in new_hashes],
        "new": [name for name in new_hashes if name not in old_hashes],
        "modified": [name for name, new in new_hashes.items() if old_hashes.get(name, new) != new],
    }
    return "; ".join(
        f"{change} columns: {format_names(names)}"
        for change, names in names_by_change.items()
        if names
    )
