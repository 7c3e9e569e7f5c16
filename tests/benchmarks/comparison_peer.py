"""The comparison of cases/comparison.py, as a user of scikit-learn and LightGBM would write it.

As a script it takes a CSV file, the target, the task, a .npy file of folds and the number of cores.
"""

import sys

import numpy as np
import polars as pl


def compute_mean_losses(frame, target, task, fold_indices, cores):
    """Each model's mean loss over the folds. Rows of fold -1 are the test rows."""
    import lightgbm
    from sklearn import ensemble, linear_model, model_selection, neighbors, tree
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    is_classification = task == "classification"
    kind = "Classifier" if is_classification else "Regressor"
    features = frame.drop(target)
    is_text = np.array([dtype == pl.String for dtype in features.dtypes])
    # Encoded once, before the folds, which favors the peer.
    x = features.with_columns(pl.col(pl.String).rank("dense") - 1).cast(pl.Float64).to_numpy()
    y = (frame[target].rank("dense") - 1 if is_classification else frame[target]).to_numpy()
    x, y = x[fold_indices >= 0], y[fold_indices >= 0]
    folds = model_selection.PredefinedSplit(fold_indices[fold_indices >= 0])

    def with_scaling(model):
        steps = [SimpleImputer()] if np.isnan(x[:, ~is_text]).any() else []
        steps.append(StandardScaler())
        if not is_text.any():
            return make_pipeline(*steps, model)
        one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        both = make_column_transformer((make_pipeline(*steps), ~is_text), (one_hot, is_text))
        return make_pipeline(both, model)

    def compute_mean_loss(model, **params):
        scoring = "neg_log_loss" if is_classification else "neg_root_mean_squared_error"
        scores = model_selection.cross_val_score(
            model, x, y, cv=folds, scoring=scoring, n_jobs=cores, params=params, error_score="raise"
        )
        return -scores.mean()

    linear = (
        linear_model.LogisticRegression(max_iter=1000)
        if is_classification
        else linear_model.Ridge()
    )
    forest = getattr(ensemble, f"RandomForest{kind}")
    boosting = getattr(lightgbm, f"LGBM{kind}")(n_jobs=1, verbose=-1)
    return [
        compute_mean_loss(with_scaling(linear)),
        compute_mean_loss(
            getattr(tree, f"DecisionTree{kind}")(min_samples_leaf=20, random_state=0)
        ),
        compute_mean_loss(forest(min_samples_leaf=5, max_features="sqrt", random_state=0)),
        compute_mean_loss(boosting, categorical_feature=np.flatnonzero(is_text).tolist()),
        compute_mean_loss(with_scaling(getattr(neighbors, f"KNeighbors{kind}")(n_neighbors=45))),
    ]


if __name__ == "__main__":
    file, target, task, folds, cores = sys.argv[1:]
    print(min(compute_mean_losses(pl.read_csv(file), target, task, np.load(folds), int(cores))))
