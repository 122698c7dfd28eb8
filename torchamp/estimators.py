"""Estimators for scikit-learn, which must be installed: pip install ".[sklearn]"."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from torchamp._factor_graphs import communities
from torchamp._tabular.classes import classify
from torchamp._tabular.regression import MAX_STEPS, regress
from torchamp._tabular.table import checked_weights

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, ClusterMixin, RegressorMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

    from torchamp._bilinear.estimator import AMPDictionaryLearning
except ImportError as error:
    raise ImportError(
        "torchamp.estimators needs scikit-learn 1.6 or later: pip install -U scikit-learn"
    ) from error

__all__ = ["AMPClassifier", "AMPDictionaryLearning", "AMPRegressor", "BPCommunities"]

_INPUTS: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


class _Estimator(BaseEstimator):
    def __init__(
        self, prior: str = "auto", *, max_iter: int = MAX_STEPS, tol: float | None = None
    ) -> None:
        self.prior, self.max_iter, self.tol = prior, max_iter, tol

    def _fit(self, X: Any, y: np.ndarray, sample_weight: Any, method: Callable[..., Any]) -> Self:
        options = {"prior": self.prior, "max_steps": self.max_iter, "tol": self.tol}
        found = method(X, y, sample_weight=sample_weight, **options)
        if found.status != "CONVERGED":
            message = f"{found.method} ended with status {found.status}. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        for note in found.notes:
            warnings.warn(note, ConvergenceWarning, stacklevel=3)
        self._posterior = found
        self.coef_, self.coef_std_, self.intercept_ = (
            found.weights,
            found.deviations,
            found.intercept,
        )
        self.density_, self.method_, self.n_iter_ = found.density, found.method, found.steps
        return self

    @property
    def inclusion_(self) -> np.ndarray | None:
        """None for an estimator that an earlier release fitted."""
        check_is_fitted(self)
        chances = self._posterior.inclusion
        return None if chances is None else np.broadcast_to(chances, self.coef_.shape).copy()

    def _inputs(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **_INPUTS)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class AMPRegressor(RegressorMixin, _Estimator):
    """Bayesian linear regression, with the sparsity, scale and noise learned from the data.

    Features are standardised inside, and there is an intercept. A table of moderate size gets
    expectation propagation, from several starts. A large one gets `GAMP` if its entries are
    independent, and otherwise `VAMP`. In `fit`, a `sample_weight` counts as copies of its row.

    Args:
        prior: "sparse" is Gauss-Bernoulli, and "gaussian" is ridge regression. "auto" takes the
            one with the better evidence, or on a large table the first that converges.
        max_iter, tol: as `max_steps` and `tol` in `solve`. `tol` is 1e-4, or 1e-3 for a classifier.

    Attributes:
        coef_, coef_std_, intercept_: posterior means and deviations, in the units of X and y.
        inclusion_: the probability that each weight is not zero. It is 1 with the Gaussian prior.
        noise_, density_: the learned variance of the noise, and fraction of nonzero weights.
        method_, n_iter_: what was run, and for how many steps.

    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> mean, deviation = AMPRegressor().fit(X, y).predict(X, return_std=True)
    >>> round(float(np.mean(abs(y - mean) < 2 * deviation)), 1)
    1.0
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the posterior of the weights from a table X, (M, N), and its labels y."""
        X, y = validate_data(self, X, y, y_numeric=True, ensure_min_samples=2, **_INPUTS)
        self._fit(X, y, sample_weight, functools.partial(regress, is_binary=False))
        self.noise_ = self._posterior.noise
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The posterior mean of y, and if asked its deviation, which includes the noise."""
        X = self._inputs(X)
        mean = self._posterior.field(X)
        return (mean, self._posterior.label_deviation(X)) if return_std else mean


class AMPClassifier(ClassifierMixin, _Estimator):
    """Bayesian logistic regression for any number of classes.

    Arguments and attributes are as in `AMPRegressor`, less `noise_`. With two classes, `coef_` has
    the shape (1, N), and gives the log odds of `classes_[1]`. With more it has a row for each, the
    method is `VAMP` on the softmax, and a sparse prior keeps or drops a feature for all at once.

    >>> classifier = AMPClassifier().fit([[0], [1], [2], [3]], ["no", "no", "yes", "yes"])
    >>> classifier.predict([[5]]).tolist()
    ['yes']
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the posterior of the weights from a table X, (M, N), and its classes y."""
        X, y = validate_data(self, X, y, ensure_min_samples=2, **_INPUTS)
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) != 2:
            check_classification_targets(y)
        if len(classes) > 2 and sample_weight is not None:  # a class with no weight is not there
            weights = checked_weights(sample_weight, len(y))
            X, sample_weight = X[weights > 0], weights[weights > 0]
            classes, codes = np.unique(y[weights > 0], return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y has only 1 class, and a classifier needs two or more.")
        if len(classes) > 2:
            self._fit(X, codes, sample_weight, classify).classes_ = classes
            return self
        binary = functools.partial(regress, is_binary=True)
        self._fit(X, 2 * codes - 1, sample_weight, binary).classes_ = classes
        self.coef_, self.coef_std_ = self.coef_[None], self.coef_std_[None]
        self.intercept_ = np.array([self.intercept_])
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        X = self._inputs(X)
        if len(self.classes_) > 2:
            return self.classes_[self._posterior.probabilities(X).argmax(-1)]
        return self.classes_[(self._posterior.field(X) > 0).astype(int)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Averaged over the posterior, and so nearer to even where the weights are unsure."""
        X = self._inputs(X)
        return self._posterior.probabilities(X)


class BPCommunities(ClusterMixin, BaseEstimator):
    """The groups of a network, by belief propagation on a block model whose parameters it learns.

    `fit` takes an adjacency matrix, sparse or dense, or a NetworkX graph, whose nodes keep their
    order. Directions, weights, loops and repeats are ignored. A doubtful fit gives a warning.

    Args:
        degree_corrected: let each node have its own degree. Without that, the groups of a real
            network are often its hubs and its leaves.
        max_iter, tol: the most steps of BP, and the change in the marginals at which it stops.
        random_state: the seed of the spectral start.

    Attributes:
        labels_, marginals_: each node's likeliest group, and its probability of each. Groups are
            numbered from the largest. A node with no edge has the marginals `shares_`.
        shares_, affinities_, evidence_: as in `graphs.Communities`.

    >>> import networkx
    >>> BPCommunities(2).fit(networkx.barbell_graph(8, 0)).marginals_.max(1).round(2).min().item()
    1.0
    """

    def __init__(
        self,
        n_groups: int = 2,
        *,
        degree_corrected: bool = True,
        max_iter: int = communities.MAX_STEPS,
        tol: float = communities.TOLERANCE,
        random_state: int = 0,
    ) -> None:
        self.n_groups, self.degree_corrected = n_groups, degree_corrected
        self.max_iter, self.tol, self.random_state = max_iter, tol, random_state

    def fit(self, X: Any, y: None = None) -> Self:
        found = communities.find_communities(
            X,
            self.n_groups,
            degree_corrected=self.degree_corrected,
            max_steps=self.max_iter,
            tol=self.tol,
            seed=self.random_state or 0,
        )
        for note in found.notes:
            warnings.warn(note, ConvergenceWarning, stacklevel=2)
        self.labels_, self.marginals_ = found.marginals.argmax(1), found.marginals
        self.shares_, self.affinities_ = found.shares, found.affinities
        self.evidence_, self.n_iter_ = found.evidence, found.steps
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.pairwise = tags.input_tags.positive_only = True
        return tags
