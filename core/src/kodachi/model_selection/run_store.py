"""Storage for a study's fold results, leaderboards and test set evaluations.

A run directory (docs/run-folders.md) uses no file locks. A write-once entry is built in a hidden
directory and then renamed. Renaming onto a non-empty directory fails, so exactly one of several
concurrent processes succeeds.
"""

import itertools
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, override

from kodachi.errors import ModelFileError, StudyError, warn
from kodachi.fitting.fitted_model import Fitted, load
from kodachi.model_selection import run_format
from kodachi.model_selection.records import (
    FoldResult,
    HoldoutEvaluation,
    HoldoutPredictions,
    Ranking,
    StudyManifest,
    StudySplit,
)
from kodachi.runtime import write_atomically

MODEL_FILE = "model.kodachi"

_STUDY_DIRECTORY = "study"
_MANIFEST_FILE = "plan.json"
_SPLIT_FILE = "split.safetensors"
_FOLD_RESULTS_DIRECTORY = "fits"
_RANKINGS_DIRECTORY = "boards"
_RANKING_FILE = "board.json"
_EVALUATIONS_DIRECTORY = "openings"
_EVALUATION_FILE = "opening.json"
_PREDICTIONS_FILE = "test.safetensors"
_REFITTED_MODEL_FILE = "refit.kodachi"
_SELECTION_FILE = "chosen.json"
_TOP_LEVEL_NAMES = (
    _STUDY_DIRECTORY,
    _FOLD_RESULTS_DIRECTORY,
    _RANKINGS_DIRECTORY,
    _EVALUATIONS_DIRECTORY,
    _SELECTION_FILE,
    MODEL_FILE,
)


class RunStore:
    """In-memory storage for one process. A `number` starts at 1, and a `fold_index` at 0."""

    def __init__(self) -> None:
        self._fold_results: dict[tuple[str, int], FoldResult] = {}
        self._fitted_models: dict[int, Fitted[Any]] = {}
        self._rankings: list[Ranking] = []
        self._evaluations: list[tuple[HoldoutEvaluation, HoldoutPredictions]] = []
        self._selected_number: int | None = None
        self._evaluation_lock = threading.Lock()

    def load_fold_result(self, component_hash: str, fold_index: int) -> FoldResult | None:
        return self._fold_results.get((component_hash, fold_index))

    def save_fold_result(self, component_hash: str, fold_index: int, result: FoldResult) -> None:
        self._fold_results[component_hash, fold_index] = result

    def load_rankings(self) -> list[Ranking]:
        return list(self._rankings)

    def save_ranking(self, ranking: Ranking) -> None:
        self._rankings.append(ranking)

    def load_evaluations(self) -> list[HoldoutEvaluation]:
        return [evaluation for evaluation, _ in self._evaluations]

    def save_evaluation(
        self, evaluation: HoldoutEvaluation, predictions: HoldoutPredictions, fitted: Fitted[Any]
    ) -> bool:
        """Return False, and save nothing, if a concurrent call has used `evaluation.number`."""
        with self._evaluation_lock:
            if evaluation.number != len(self._evaluations) + 1:
                return False
            self._fitted_models[evaluation.number] = fitted
            self._evaluations.append((evaluation, predictions))
            return True

    def load_holdout_predictions(self, number: int) -> HoldoutPredictions:
        return self._evaluations[number - 1][1]

    def load_fitted_model(self, number: int) -> Fitted[Any] | None:
        """Return None if another process fitted the model and could not serialize it."""
        return self._fitted_models.get(number)

    def save_refitted_model(self, number: int, fitted: Fitted[Any]) -> None:
        """Make `fitted` the model file of evaluation `number`. In memory, there is no such file."""

    def select_evaluation(self, number: int) -> None:
        """Make evaluation `number` the study's final result."""
        self._selected_number = number

    def load_selected_number(self) -> int | None:
        return self._selected_number


class DirectoryRunStore(RunStore):
    """Persistent storage in a run directory, which several processes may use concurrently."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path).absolute()

    @property
    def is_started(self) -> bool:
        return (self.path / _STUDY_DIRECTORY / _MANIFEST_FILE).exists()

    def initialize(self, manifest: StudyManifest, split: StudySplit) -> bool:
        """Save the manifest and the split. Return False if another process saved its own first."""
        conflicts = [name for name in _TOP_LEVEL_NAMES if (self.path / name).exists()]
        if conflicts and not self.is_started:
            raise StudyError(
                f"{self.path} is not a run directory, and a run would overwrite its "
                f"{conflicts[0]!r}. Choose another directory."
            )

        def write_files(directory: Path) -> None:
            run_format.write_record(directory / _MANIFEST_FILE, manifest)
            run_format.write_split(directory / _SPLIT_FILE, split, manifest.n_rows)

        return self._create_entry(self.path / _STUDY_DIRECTORY, write_files)

    def load_manifest(self) -> StudyManifest:
        if not self.is_started:
            raise StudyError(f"{self.path} is not a run directory. Pass one that a study created.")
        return run_format.read_record(self.path / _STUDY_DIRECTORY / _MANIFEST_FILE, StudyManifest)

    def load_split(self, n_rows: int) -> StudySplit:
        return run_format.read_split(self.path / _STUDY_DIRECTORY / _SPLIT_FILE, n_rows)

    @override
    def load_fold_result(self, component_hash: str, fold_index: int) -> FoldResult | None:
        if (result := super().load_fold_result(component_hash, fold_index)) is not None:
            return result
        result = run_format.read_fold_result(self._get_fold_path(component_hash, fold_index))
        if result is not None:
            super().save_fold_result(component_hash, fold_index, result)
        return result

    @override
    def save_fold_result(self, component_hash: str, fold_index: int, result: FoldResult) -> None:
        path = self._get_fold_path(component_hash, fold_index)
        with self._translate_write_errors():
            path.parent.mkdir(exist_ok=True)
            run_format.write_fold_result(path, result)
        super().save_fold_result(component_hash, fold_index, result)

    @override
    def load_rankings(self) -> list[Ranking]:
        return [
            run_format.read_record(directory / _RANKING_FILE, Ranking)
            for directory in self._list_entries(_RANKINGS_DIRECTORY)
        ]

    @override
    def save_ranking(self, ranking: Ranking) -> None:
        def write_files(directory: Path) -> None:
            run_format.write_record(directory / _RANKING_FILE, ranking)

        for number in itertools.count(len(self._list_entries(_RANKINGS_DIRECTORY)) + 1):
            if self._create_entry(self.path / _RANKINGS_DIRECTORY / str(number), write_files):
                return

    @override
    def load_evaluations(self) -> list[HoldoutEvaluation]:
        return [
            run_format.read_record(directory / _EVALUATION_FILE, HoldoutEvaluation)
            for directory in self._list_entries(_EVALUATIONS_DIRECTORY)
        ]

    @override
    def save_evaluation(
        self, evaluation: HoldoutEvaluation, predictions: HoldoutPredictions, fitted: Fitted[Any]
    ) -> bool:
        def write_files(directory: Path) -> None:
            run_format.write_record(directory / _EVALUATION_FILE, evaluation)
            run_format.write_holdout_predictions(directory / _PREDICTIONS_FILE, predictions)
            _save_model_if_serializable(fitted, directory / MODEL_FILE)

        is_saved = self._create_entry(self._get_evaluation_path(evaluation.number), write_files)
        if is_saved:
            self._fitted_models[evaluation.number] = fitted
        return is_saved

    @override
    def load_holdout_predictions(self, number: int) -> HoldoutPredictions:
        path = self._get_evaluation_path(number) / _PREDICTIONS_FILE
        return run_format.read_holdout_predictions(path)

    @override
    def load_fitted_model(self, number: int) -> Fitted[Any] | None:
        path = self._get_evaluation_path(number) / MODEL_FILE
        if number not in self._fitted_models and path.exists():
            self._fitted_models[number] = load(path)
        return super().load_fitted_model(number)

    @override
    def save_refitted_model(self, number: int, fitted: Fitted[Any]) -> None:
        path = self._get_evaluation_path(number) / _REFITTED_MODEL_FILE
        _save_model_if_serializable(fitted, path)
        if number == self.load_selected_number():
            self.select_evaluation(number)

    @override
    def select_evaluation(self, number: int) -> None:
        source = self._get_evaluation_path(number) / _REFITTED_MODEL_FILE
        if not source.exists():
            source = source.with_name(MODEL_FILE)
        destination = self.path / MODEL_FILE
        with self._translate_write_errors():
            if source.exists():
                with write_atomically(destination) as temporary_path:
                    shutil.copyfile(source, temporary_path)
            else:
                destination.unlink(missing_ok=True)  # it would be an earlier selection's model
            run_format.write_record(self.path / _SELECTION_FILE, run_format.Selection(number))

    @override
    def load_selected_number(self) -> int | None:
        path = self.path / _SELECTION_FILE
        number = len(self._list_entries(_EVALUATIONS_DIRECTORY))
        if path.exists():
            selection = run_format.read_record(path, run_format.Selection)
            number = min(selection.evaluation_number, number)
        return number or None

    def _get_fold_path(self, component_hash: str, fold_index: int) -> Path:
        file_name = f"{component_hash}-{fold_index + 1}.safetensors"
        return self.path / _FOLD_RESULTS_DIRECTORY / file_name

    def _get_evaluation_path(self, number: int) -> Path:
        return self.path / _EVALUATIONS_DIRECTORY / str(number)

    def _list_entries(self, directory_name: str) -> list[Path]:
        """Return the paths numbered from 1 to the highest number, whether or not each exists.

        A deleted evaluation then causes an error, instead of allowing another test set evaluation.
        """
        directory = self.path / directory_name
        numbers = [int(path.name) for path in directory.glob("*") if path.name.isdecimal()]
        return [directory / str(number) for number in range(1, max(numbers, default=0) + 1)]

    def _create_entry(self, destination: Path, write_files: Callable[[Path], None]) -> bool:
        """Create the directory `destination` atomically. Return False if it already exists."""
        temporary_path = destination.with_name(f".{uuid.uuid4().hex}")
        with self._translate_write_errors():
            try:
                temporary_path.mkdir(parents=True)
                write_files(temporary_path)
                temporary_path.rename(destination)
            except OSError:
                if not destination.exists():
                    raise
                return False
            finally:
                shutil.rmtree(temporary_path, ignore_errors=True)
        return True

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StudyError(
                f"Cannot write to the run directory {self.path}: {error.strerror or error}."
            ) from error


def _save_model_if_serializable(fitted: Fitted[Any], path: Path) -> None:
    try:
        fitted.save(path)
    except ModelFileError as error:
        if isinstance(error.__cause__, OSError):
            raise
        warn(f"The run directory stores this model's scores but not the model. {error}")
