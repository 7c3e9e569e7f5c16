"""Checks each solver path against scikit-learn and the optimality (KKT) conditions."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import linear_model

import kodachi as kd
from kodachi.data import Column, Target
from kodachi_logistic import Linear, Logistic
from kodachi_logistic.hessian import DampedCholesky


class SyntheticProblem:
    """A random frame and its explicit design matrix. `n_classes=0` means regression."""

    def __init__(self, n_rows, n_numeric, n_classes, cardinalities=(), *, weighted=True, seed=0):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(n_rows, n_numeric)) + rng.normal(size=(n_rows, 1))
        x = x * rng.exponential(5, n_numeric) + 3
        weights = rng.uniform(0.2, 3, n_rows) if weighted else np.ones(n_rows)
        self.weights = weights / weights.mean()
        codes = [rng.permutation(n_rows) % cardinality for cardinality in cardinalities]
        self.raw_design = np.column_stack(
            [
                np.ones(n_rows),
                x,
                *(np.eye(column_codes.max() + 1)[column_codes] for column_codes in codes),
            ]
        )
        self.scales, self.centers = (
            np.ones(self.raw_design.shape[1]),
            np.zeros(self.raw_design.shape[1]),
        )
        self.centers[1 : n_numeric + 1] = means = np.average(x, 0, weights)
        self.scales[1 : n_numeric + 1] = np.average((x - means) ** 2, 0, weights) ** 0.5
        self.design = (self.raw_design - self.centers) / self.scales
        true_coefficients = rng.normal(
            size=(self.raw_design.shape[1], max(n_classes, 1))
        ) / np.sqrt(n_numeric)
        scores = self.design @ true_coefficients + rng.gumbel(size=(n_rows, max(n_classes, 1)))
        self.y = scores.argmax(axis=1) if n_classes else 7 * scores[:, 0] + 100
        categorical = {
            f"c{index}": pl.Series(column_codes).cast(str).str.zfill(5)
            for index, column_codes in enumerate(codes)
        }
        self.frame = pl.DataFrame(x, orient="row").with_columns(**categorical, y=self.y, w=weights)

    def fit(self, model):
        return kd.fit(model, self.frame, "y", weight="w", task=model.tasks[0])

    def compute_residuals(self, fitted):
        outputs = fitted.outputs(self.frame)
        if not fitted.classes:
            return outputs - self.y[:, None]
        residuals = outputs - (self.y[:, None] == np.array(fitted.classes))
        return residuals[:, 1:] if len(fitted.classes) == 2 else residuals

    def compute_kkt_violation(self, model):
        """Return the largest violation of the KKT conditions, divided by the row count."""
        fitted = self.fit(model)
        gradient = (self.compute_residuals(fitted).T * self.weights) @ self.design
        estimates = fitted.predictor.coefficients["estimate"].to_numpy().reshape(gradient.shape)
        slopes = (estimates * self.scales)[:, 1:]
        smooth_gradient = gradient[:, 1:] + model.l2 * slopes
        l1_subgradient = np.where(
            slopes, model.l1 * np.sign(slopes), -smooth_gradient.clip(-model.l1, model.l1)
        )
        return max(
            np.abs(smooth_gradient + l1_subgradient).max(), np.abs(gradient[:, 0]).max()
        ) / len(self.y)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(("l1", "l2"), [(0, 0), (0, 1), (0, 40), (3, 0), (2, 5)])
def test_logistic_matches_scikit_learn(n_classes, l1, l2):
    problem = SyntheticProblem(300, 5, n_classes, [3])
    reference = linear_model.LogisticRegression(
        alpha=l1 + l2 or 1e-12,
        l1_ratio=l1 / (l1 + l2) if l1 else 0,
        solver="saga" if l1 else "newton-cg",
        tol=1e-9,
        max_iter=20_000,
        random_state=0,
    ).fit(problem.design[:, 1:], problem.y, problem.weights)
    actual = problem.fit(Logistic(l1=l1, l2=l2)).outputs(problem.frame)
    np.testing.assert_allclose(actual, reference.predict_proba(problem.design[:, 1:]), atol=2e-6)


@pytest.mark.parametrize(
    ("model", "reference"),
    [
        (Linear(l2=0), linear_model.LinearRegression()),
        (Linear(), linear_model.Ridge(1)),
        (Linear(l1=90, l2=0), linear_model.Lasso(90 / 300, tol=1e-12)),
        (Linear(l1=60, l2=20), linear_model.ElasticNet(80 / 300, l1_ratio=0.75, tol=1e-12)),
    ],
)
def test_linear_matches_scikit_learn(model, reference):
    problem = SyntheticProblem(300, 8, 0, [4])
    expected = reference.fit(problem.design[:, 1:], problem.y, problem.weights)
    actual = problem.fit(model).predict(problem.frame)
    np.testing.assert_allclose(actual, expected.predict(problem.design[:, 1:]), rtol=1e-7)


@pytest.mark.parametrize("l1", [0, 2])
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((70_000, 3, 2, [3]), id="many rows"),
        pytest.param((60, 900, 2), id="wide"),
        pytest.param((60, 900, 0), id="wide regression"),
        pytest.param((1500, 6, 40), id="many classes"),
        pytest.param((2000, 3, 3, [5, 700, 400]), id="many categories"),
        pytest.param((2000, 3, 0, [5, 1000]), id="one high-cardinality column"),
    ],
)
def test_solver_satisfies_kkt_conditions_for_each_shape(shape, l1):
    model = (Logistic if shape[2] else Linear)(l1=l1, tol=1e-12, max_iter=5000)
    assert SyntheticProblem(*shape).compute_kkt_violation(model) < 2e-5


@pytest.mark.parametrize("n_categories", [3, 40])
def test_logistic_reaches_optimum_on_very_wide_table(n_categories):
    rng, n_rows, n_numeric = np.random.default_rng(n_categories), 100, 50_000
    x, codes = (
        stats.zscore(rng.normal(size=(n_numeric, n_rows)), 1),
        np.arange(n_rows) % n_categories,
    )
    y = (x[0] + rng.normal(size=n_rows) > 0).astype(np.int32)
    columns = [Column(f"x{index}") for index in range(n_numeric)]
    columns.append(Column("c", "category", tuple(f"{code:02}" for code in range(n_categories))))
    target = Target("y", "classification", (0, 1), pl.Int32(), 1)
    data = kd.Dataset(kd.Features(columns, np.vstack([x, codes])), target, y)
    predictor = Logistic().fit(data, kd.Context())
    # The optimum depends only on the Gram matrix, so its square root is an equivalent design.
    design = np.linalg.cholesky(x.T @ x + (codes[:, None] == codes))
    reference = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(design, y)

    def compute_objective(probabilities, *slopes):
        penalty = sum((values**2).sum() for values in slopes) / 2
        return penalty - np.log(probabilities[np.arange(n_rows), y]).sum()

    fitted = predictor.scaled_coefficients
    actual = compute_objective(
        predictor.predict(data.features, kd.Context()), fitted.slopes, fitted.effects
    )
    assert predictor.converged
    assert actual == pytest.approx(
        compute_objective(reference.predict_proba(design), reference.coef_), rel=1e-3
    )


@pytest.mark.parametrize("off_diagonal", [1e6, np.nan])
def test_damped_cholesky_raises_if_every_attempt_fails(off_diagonal):
    matrix = np.array([[1, off_diagonal], [off_diagonal, 1]])
    with pytest.raises(kd.errors.DataError, match="positive definite"):
        DampedCholesky(matrix, matrix.diagonal())


@given(st.integers(0, 999), st.sampled_from([0, 2, 3]), st.sampled_from([0, 0.5, 8]))
def test_solver_satisfies_kkt_conditions_on_small_tables(seed, n_classes, l1):
    model = (Logistic if n_classes else Linear)(l1=l1)
    assert (
        SyntheticProblem(
            40 + seed % 300, 1 + seed % 7, n_classes, [3], seed=seed
        ).compute_kkt_violation(model)
        < 1e-5
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_standard_errors_match_closed_form(n_classes, weighted):
    problem = SyntheticProblem(500, 3, n_classes, [3], weighted=weighted)
    fitted = problem.fit(Logistic(l2=0) if n_classes else Linear(l2=0))
    x, weights = np.delete(problem.raw_design, 4, axis=1), problem.weights
    residuals = problem.compute_residuals(fitted)[:, -max(n_classes - 1, 1) :]
    probabilities = fitted.outputs(problem.frame)[:, 1:]
    curvatures = [np.diag(p) - np.outer(p, p) if n_classes else np.eye(1) for p in probabilities]
    per_row = zip(weights, curvatures, x, strict=True)
    covariance = np.linalg.inv(
        sum(w * np.kron(curvature, np.outer(row, row)) for w, curvature, row in per_row)
    )
    if weighted:
        scores = np.einsum("i,ik,ij->ikj", weights, residuals, x).reshape(500, -1)
        covariance = covariance @ scores.T @ scores @ covariance
    elif not n_classes:
        covariance *= (residuals**2).sum() / (500 - 6)
    table = fitted.predictor.summary(0.9).drop_nulls("std_error")
    std_errors, distribution = (
        np.sqrt(covariance.diagonal()),
        stats.norm() if n_classes else stats.t(500 - 6),
    )
    np.testing.assert_allclose(table["std_error"], std_errors, rtol=1e-6)
    estimates = table["estimate"].to_numpy()
    np.testing.assert_allclose(
        table["p"], 2 * distribution.sf(abs(estimates) / std_errors), rtol=1e-3
    )
    np.testing.assert_allclose(
        table["high"], estimates + distribution.ppf(0.95) * std_errors, rtol=1e-4
    )
    if n_classes:
        np.testing.assert_allclose(table["odds_ratio"], np.exp(estimates))
    elif not weighted:
        log_likelihood = stats.norm.logpdf(residuals, scale=residuals.std()).sum()
        assert fitted.predictor.aic == pytest.approx(2 * 7 - 2 * log_likelihood)


@pytest.mark.parametrize("n_classes", [0, 2, 5])
def test_contributions_sum_to_score_and_predict_row_matches_batch(n_classes):
    problem = SyntheticProblem(700, 4, n_classes, [6])
    fitted = problem.fit(Logistic() if n_classes else Linear())
    features, outputs = fitted.encode(problem.frame), fitted.outputs(problem.frame)
    values, base, scale = fitted.predictor.contributions(features, kd.Context())
    total = values.sum(axis=2) + base
    inverse_link = {"value": np.array, "log odds": special.expit}.get(
        scale, lambda scores: special.softmax(scores, 1)
    )
    np.testing.assert_allclose(inverse_link(total), outputs[:, -total.shape[1] :])
    np.testing.assert_allclose(np.average(values, 0, problem.weights), 0, atol=1e-9)
    assert (
        np.array([fitted.predictor.predict_row(row) for row in features.matrix()]) == outputs
    ).all()


@pytest.mark.parametrize("n_classes", [0, 2, 6])
def test_fit_is_deterministic_across_thread_counts(n_classes, monkeypatch):
    problem, results = SyntheticProblem(50_000, 8, n_classes, [4]), []
    for threads in ("1", "3"):
        monkeypatch.setenv("KODACHI_THREADS", threads)
        fitted = problem.fit(Logistic(l2=0) if n_classes else Linear(l2=0))
        results.append(fitted.predictor.coefficients)
    assert results[0].equals(results[1])
