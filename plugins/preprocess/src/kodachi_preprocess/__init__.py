"""Preprocessing transforms, and the pipeline that chains them with a model."""

from collections.abc import Callable, Mapping

import kodachi as kd
from kodachi_preprocess.datetime_features import DatetimeEncoder, DatetimeFeatures
from kodachi_preprocess.feature_selection import ColumnSelector, DropCorrelated, SelectTop
from kodachi_preprocess.impute import Impute, Imputer
from kodachi_preprocess.interaction_features import InteractionEncoder, InteractionFeatures
from kodachi_preprocess.one_hot import OneHot, OneHotEncoder
from kodachi_preprocess.pipeline import Pipeline, PipelineFit
from kodachi_preprocess.standardize import Standardize, Standardizer
from kodachi_preprocess.text_features import TextEncoder, TextFeatures

__all__ = [
    "DatetimeFeatures",
    "DropCorrelated",
    "Impute",
    "InteractionFeatures",
    "OneHot",
    "Pipeline",
    "PipelineFit",
    "SelectTop",
    "Standardize",
    "TextFeatures",
]


@kd.hookimpl
def kodachi_models() -> Mapping[str, Callable[..., kd.Model[kd.Predictor]]]:
    return {"pipeline": Pipeline}


@kd.hookimpl
def kodachi_transforms() -> Mapping[str, Callable[..., kd.Transform]]:
    return {
        "standardize": Standardize,
        "impute": Impute,
        "one_hot": OneHot,
        "drop_correlated": DropCorrelated,
        "select_top": SelectTop,
        "datetime_features": DatetimeFeatures,
        "text_features": TextFeatures,
        "interaction_features": InteractionFeatures,
    }


@kd.hookimpl
def kodachi_savables() -> Mapping[str, type[kd.Savable]]:
    savables: list[type[kd.Savable]] = [
        PipelineFit,
        Standardizer,
        Imputer,
        OneHotEncoder,
        ColumnSelector,
        DatetimeEncoder,
        TextEncoder,
        InteractionEncoder,
    ]
    return {savable.kind: savable for savable in savables}
