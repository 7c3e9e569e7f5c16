"""The loss and time of pipelines with generated features, on the public data sets."""

import functools

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline, make_union

import kodachi as kd
from benchmarks.harness import Case, Contender
from benchmarks.tables import load_table

TRANSFORMS_BY_TABLE = {
    "sms_spam": ["text_features"],
    "midwest_survey": ["text_features"],
    "employee_salaries": ["datetime_features", "text_features"],
    "bike_sharing": ["datetime_features"],
    "airfoil_self_noise": ["interaction_features"],
    "kin8nm": ["interaction_features"],
    "amazon_employee_access": ["interaction_features"],
}


def build_contender(model, table):
    fit = functools.partial(kd.fit, model, table.train, table.target, task=table.task)
    return Contender(fit, table.score_fitted)


def build_boosting_fit(name):
    model = kd.pipeline(*TRANSFORMS_BY_TABLE[name], "boosting")
    return {"kodachi": build_contender(model, load_table(name))}


def build_text_fit():
    table = load_table("sms_spam")
    train, test = table.train["message"].to_list(), table.test["message"].to_list()
    peer = make_pipeline(
        make_union(
            TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True),
            TfidfVectorizer(analyzer="char", ngram_range=(2, 4), min_df=2, sublinear_tf=True),
        ),
        LogisticRegressionCV(Cs=[1, 10, 100], scoring="neg_log_loss"),
    )
    return {
        "kodachi": build_contender(kd.pipeline("text_features", "logistic"), table),
        "scikit-learn": Contender(
            lambda: peer.fit(train, table.train_y),
            lambda fitted: table.score_outputs(fitted.predict_proba(test)),
        ),
    }


def list_cases():
    yield Case("text features and logistic fit, sms_spam", build_text_fit)
    for name in TRANSFORMS_BY_TABLE:
        yield Case(f"generated features fit, {name}", functools.partial(build_boosting_fit, name))
