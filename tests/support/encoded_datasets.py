"""Builds the `Dataset` that a model's `fit` or a transform's `learn` receives."""

from kodachi.data.roles import ColumnRoles


def encode_dataset(frame, target="y"):
    roles = ColumnRoles(target)
    return roles.build_dataset(frame, roles.infer_target(frame))
