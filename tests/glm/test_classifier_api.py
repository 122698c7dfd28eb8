"""What scikit-learn's tools expect of a classifier."""

import numpy as np
import pytest
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression

from torchamp import estimators
from torchamp.estimators import AMPClassifier


def table(classes):
    source = np.random.default_rng(0)
    X = source.normal(size=(90, 4))
    return X, (2 * X + source.gumbel(size=X.shape))[:, :classes].argmax(1)


@pytest.mark.parametrize("classes", [2, 4])
def test_scores_and_logarithms_agree_with_the_probabilities(classes):
    X, y = table(classes)
    fitted = AMPClassifier().fit(X, y)
    chances, scores = fitted.predict_proba(X), fitted.decision_function(X)
    assert np.exp(fitted.predict_log_proba(X)) == pytest.approx(chances)
    assert np.array_equal(scores > 0 if classes == 2 else scores.argmax(1), chances.argmax(1))


def test_a_class_with_no_weight_keeps_its_column():
    X, y = table(3)
    vote = VotingClassifier([("a", AMPClassifier()), ("b", LogisticRegression())], voting="soft")
    chances = vote.fit(X, y, sample_weight=1.0 * (y != 1)).predict_proba(X)
    assert chances[:, 1].max() < 0.01


def test_a_random_state_is_a_seed():
    X = np.random.default_rng(0).normal(size=(30, 2)) @ np.arange(10.0).reshape(2, 5)
    X[3, 1] = np.nan
    one, other = (
        estimators.AMPCompletion(random_state=np.random.RandomState(1)).fit_transform(X)
        for _ in range(2)
    )
    assert np.array_equal(one, other)
