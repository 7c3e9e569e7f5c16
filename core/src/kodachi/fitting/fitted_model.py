"""The fitted model: a predictor and its schema, with frames as input and labels as output."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import Codes, Floats
from kodachi.data import Features, Label, Schema, Task
from kodachi.data.encoding import encode_frame, get_unseen_examples, warn_unseen_categories
from kodachi.data.exposure import apply_exposure, read_row_exposure
from kodachi.data.frames import FrameLike, as_frame, build_frame
from kodachi.data.rows import RowEncoder
from kodachi.data.summary import LazySummary
from kodachi.errors import DataError, SettingError
from kodachi.fitting.outputs import BOUND_NAMES, choose_classes, predict_bounds, predict_outputs
from kodachi.fitting.shap_values import (
    SamplingExplainer,
    build_quantile_background,
    compute_shap_frame,
    sample_background_rows,
)
from kodachi.html import render_notebook_cell
from kodachi.protocols import Explainable, IntervalPredictor, Json, Predictor, RowPredictor
from kodachi.runtime import Context
from kodachi.settings import real
from kodachi.text import escape_control_characters
lazy from kodachi.fitting.export import export_model
lazy from kodachi.serialization import SavedModel, read_model, write_model


@attrs.frozen(eq=False, slots=False, repr=False)
class Fitted[PredictorT: Predictor]:
    """A fitted model, from `fit` or `load`. Input columns match by name; others are ignored.

    A model that was fitted with `exposure` also needs that column, and scales its results by it.

    Args:
        predictor: The model's learned state, which predicts from encoded features.
        schema: The feature columns and the target.
        description: The model and its non-default hyperparameters, as text.
        threshold: The minimum probability at which the positive class is predicted. None predicts
            the most probable class.
        settings: All hyperparameters as JSON values, for information only.
        quantiles: Each training column's quantiles, which are the default SHAP background of a
            predictor that is not `Explainable`.
        read_options: How the values of the training file were read: any of `missing`, `decimal`,
            `date_order` and `units`. `kodachi predict` applies them to new files.
        test_scores: For a model from `Final.refit`, the `Final.scores` that were recorded before
            it trained on the test set.
        training_summary: The baseline and a histogram of each training column, for `evaluate`.

    Examples:
        >>> fitted = kd.fit("baseline", penguins, target="species")
        >>> fitted.predict_proba(penguins).columns
        ['Adelie', 'Chinstrap', 'Gentoo']
    """

    predictor: PredictorT
    schema: Schema
    description: str
    threshold: float | None = attrs.field(default=None, validator=real(at_least=0, or_none=True))
    settings: Mapping[str, Json] = attrs.field(factory=dict)
    quantiles: Floats | None = None
    read_options: Mapping[str, Any] = attrs.field(factory=dict)
    test_scores: pl.DataFrame | None = None
    training_summary: LazySummary | None = None

    def __attrs_post_init__(self) -> None:
        if self.threshold is not None and len(self.classes) != 2:
            raise SettingError("A threshold needs a target with two classes.")

    @property
    def task(self) -> Task:
        """The task: classification or regression."""
        return self.schema.target.task

    @property
    def classes(self) -> tuple[Label, ...]:
        """The sorted class labels. Empty for regression."""
        return self.schema.target.classes

    @property
    def coverage(self) -> float | None:
        """The nominal coverage of `predict_interval`, or None if the model has no intervals."""
        return self.predictor.coverage if isinstance(self.predictor, IntervalPredictor) else None

    def with_threshold(self, threshold: float | None) -> Fitted[PredictorT]:
        """Return a copy of this binary classifier with another decision threshold.

        The copy has no `test_scores`, because they depend on the threshold.

        Args:
            threshold: The minimum probability of the positive class, or None for argmax.
        """
        return attrs.evolve(self, threshold=threshold, test_scores=None)

    def predict(self, frame: FrameLike) -> pl.Series:
        """Return each row's label in the target's dtype, or its Float64 value.

        Args:
            frame: A table with the model's feature columns.
        """
        return self.decide(self.outputs(frame))

    def predict_proba(self, frame: FrameLike) -> pl.DataFrame:
        """Return the class probabilities, in one column per class named `str(label)`.

        Args:
            frame: A table with the model's feature columns.
        """
        names = self._class_names
        return build_frame(self.outputs(frame).T, names)

    def predict_interval(self, frame: FrameLike) -> pl.DataFrame:
        """Return each row's prediction interval, in the columns `lower` and `upper`.

        Args:
            frame: A table with the model's feature columns.

        Raises:
            SettingError: If the model has no prediction intervals.
        """
        if not isinstance(self.predictor, IntervalPredictor):
            remedy = (
                "A classifier has `predict_proba` instead."
                if self.classes
                else "Pass `coverage` to `finalize`, or wrap the model in 'conformal'."
            )
            raise SettingError(f"{self.description} has no prediction intervals. {remedy}")
        table = as_frame(frame, self._non_categorical_names)
        exposure = self.schema.target.get_exposure(table)
        bounds = predict_bounds(self.predictor, self.encode(table), exposure, Context())
        return build_frame(bounds.T, BOUND_NAMES)

    def predict_row(self, row: Mapping[str, Any]) -> Label:
        """Return the label or value for one row, with low latency.

        Args:
            row: A value for each feature column, by name.
        """
        outputs = self._predict_row_outputs(row)
        if not self.classes:
            return float(outputs[0])
        return self.classes[choose_classes(outputs, self.schema.target, self.threshold)]

    def predict_proba_row(self, row: Mapping[str, Any]) -> dict[str, float]:
        """Return the class probabilities for one row, keyed by `str(label)`.

        Args:
            row: A value for each feature column, by name.
        """
        return dict(zip(self._class_names, self._predict_row_outputs(row).tolist(), strict=True))

    def explain(
        self,
        frame: FrameLike,
        *,
        label: Label | None = None,
        background: FrameLike | None = None,
        seed: int = 0,
    ) -> pl.DataFrame:
        """Compute SHAP values: each column's contribution to each row's prediction.

        They are exact for an `Explainable` predictor without `background`, and otherwise estimated
        by permutation sampling.

        Args:
            frame: The rows to explain.
            label: The class to explain. Defaults to the positive class if there is one, and
                otherwise to each row's predicted class.
            background: The reference rows. Sampling defaults to the training quantiles, and to a
                missing value for free text.
            seed: The random seed for sampling.

        Returns:
            One column per feature, and then the base value. Its name gives the scale on which each
                row sums to its prediction, as in `base (log odds)`.
        """
        table, target = as_frame(frame, self._non_categorical_names), self.schema.target
        features, exposure, context = self.encode(table), target.get_exposure(table), Context(seed)
        explainer = self._make_explainer(background, context)

        def compute_explanation() -> pl.DataFrame:
            outputs = self._select_explained_outputs(features, label, context)
            return compute_shap_frame(explainer, features, target, outputs, context, exposure)

        return context.run_interruptibly(compute_explanation)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model atomically to one file, which `kodachi.load` reads.

        Args:
            path: The destination. An existing file is replaced once the new one is complete.
        """
        write_model(path, SavedModel(**attrs.asdict(self, recurse=False)))

    def export(self, path: str | os.PathLike[str], **options: object) -> None:
        """Write the model with its preprocessing, in a format that runs without kodachi.

        Args:
            path: The destination, which is written atomically. It ends in `.onnx` or `.sql`.
            **options: For SQL, `dialect`, `table`, `schema` and `keep`. See `SqlExporter`.

        Raises:
            ExportError: If a component cannot be exported, or the model exceeds a format's limit.
        """
        export_model(path, options, self.predictor, self.schema, self.threshold, self.description)

    def outputs(self, frame: FrameLike) -> Floats:
        """Return the predictor's probabilities or values, of shape (n_rows, n_outputs).

        Args:
            frame: A table with the model's feature columns.
        """
        table = as_frame(frame, self._non_categorical_names)
        if table.height == 1:
            return self._predict_row_outputs(table.row(0, named=True), table)[np.newaxis]
        context = Context()
        features = self._encode_frame(table, context)
        outputs = predict_outputs(self.predictor, features, self.schema.target, context)
        return apply_exposure(outputs, self.schema.target.get_exposure(table))

    def decide(self, outputs: Floats) -> pl.Series:
        """Return the labels or values for precomputed outputs, applying `threshold`.

        Args:
            outputs: An array of shape (n_rows, n_outputs).
        """
        target = self.schema.target
        if not target.classes:
            return pl.Series(target.name, outputs[:, 0])
        return target.decode(choose_classes(outputs, target, self.threshold))

    def encode(self, frame: FrameLike) -> Features:
        """Return the encoded features that the predictor receives.

        Args:
            frame: A table with the model's feature columns.
        """
        return self._encode_frame(as_frame(frame, self._non_categorical_names), Context())

    def __repr__(self) -> str:
        target = self.schema.target
        classes = f" ({len(target.classes)} classes)" if target.classes else ""
        return (
            f"<Fitted {escape_control_characters(self.description)}: "
            f"{target.task} of {target.name!r}{classes} from {len(self.schema.columns)} columns>"
        )

    def _repr_html_(self) -> str:
        target, columns = self.schema.target, self.schema.columns
        table = pl.DataFrame(
            {
                "column": [column.name for column in columns],
                "kind": [column.kind for column in columns],
                "categories": [len(column.categories) or None for column in columns],
            }
        )
        notes = [
            target.classes and f"Classes: {', '.join(map(str, target.classes))}.",
            self.threshold is not None and f"Threshold: {self.threshold:.4g}.",
        ]
        heading = f"{self.description}: {target.task} of {target.name}"
        return render_notebook_cell(heading, table, notes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), attrs.astuple(self, recurse=False)

    def _make_explainer(self, background: FrameLike | None, context: Context) -> Explainable:
        if background is not None:
            background_rows = sample_background_rows(self.encode(background), context)
        elif isinstance(self.predictor, Explainable):
            return self.predictor
        elif self.quantiles is not None:
            background_rows = build_quantile_background(
                self.schema.columns, self.quantiles, context
            )
        else:
            background_rows = None
        if background_rows is None or not background_rows.n_rows:
            raise DataError("The SHAP background has no rows. Pass rows as `background`.")
        return SamplingExplainer(self.predictor, self.schema.target, background_rows)

    def _select_explained_outputs(
        self, features: Features, label: Label | None, context: Context
    ) -> Codes:
        target = self.schema.target
        if label is not None and not target.classes:
            raise SettingError(f"{target.name!r} is a regression target, so `label` must be None.")
        code = target.positive if label is None else target.get_class_code(label)
        if code is not None or not target.classes:
            return np.full(features.n_rows, code or 0, np.int32)
        outputs = predict_outputs(self.predictor, features, target, context)
        return choose_classes(outputs, target, self.threshold)

    def _encode_frame(self, frame: pl.DataFrame, context: Context) -> Features:
        features, unseen = encode_frame(frame, self.schema.columns, context)
        warn_unseen_categories(unseen, get_unseen_examples(features))
        return features

    def _predict_row_outputs(
        self, row: Mapping[str, Any], frame: pl.DataFrame | None = None
    ) -> Floats:
        values, unseen = self._row_encoder(row, frame)
        if unseen:
            warn_unseen_categories(unseen, {name: [str(row[name])] for name in unseen})
        if self._row_predictor is not None:
            outputs = self._row_predictor.predict_row(values)
        else:
            features = self._row_encoder.build_features(row, values, unseen)
            outputs = predict_outputs(self.predictor, features, self.schema.target, Context())[0]
        if (name := self.schema.target.exposure) is None:
            return outputs
        return apply_exposure(outputs[np.newaxis], read_row_exposure(row, name)).ravel()

    @functools.cached_property
    def _non_categorical_names(self) -> frozenset[str]:
        names = [column.name for column in self.schema.columns if not column.is_category]
        exposure = self.schema.target.exposure
        return frozenset(names if exposure is None else [*names, exposure])

    @functools.cached_property
    def _row_encoder(self) -> RowEncoder:
        return RowEncoder(self.schema.columns)

    @functools.cached_property
    def _row_predictor(self) -> RowPredictor | None:
        return self.predictor if isinstance(self.predictor, RowPredictor) else None

    @functools.cached_property
    def _class_names(self) -> list[str]:
        if not self.classes:
            raise SettingError(
                f"{self.schema.target.name!r} is a regression target, so it has no probabilities. "
                "Call `predict`, or fit with task='classification'."
            )
        return [str(label) for label in self.classes]


def load(path: str | os.PathLike[str]) -> Fitted[Any]:
    """Return the model that `Fitted.save` wrote. The file is validated, and no code in it is run.

    Args:
        path: The model file.

    Raises:
        ModelFileError: If the file is missing, corrupt or in a newer format.

    Examples:
        >>> kd.fit("baseline", penguins, target="species").save("penguins.kodachi")
        >>> kd.load("penguins.kodachi").description
        'baseline'
    """
    return Fitted(**read_model(path)._asdict())
