"""AMP against scikit-learn: on a large Gaussian problem, its own data sets, and wide tables."""

import functools
import time
import warnings

import numpy as np
from sklearn import datasets, linear_model
from sklearn.model_selection import KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchamp as ta
from benchmarks._timing import ratio, report, seconds
from torchamp.estimators import AMPClassifier, AMPRegressor

TRUTH = ta.GLM(ta.priors.GaussBernoulli(0.1), ta.channels.Linear(1e-3))
GUESS = ta.GLM(ta.priors.GaussBernoulli(0.5), ta.channels.Linear(0.1))
TOLERANCES = 10 ** -np.arange(1, 6.1, 0.5)


def run() -> None:
    print("M = 5000, N = 10000, density 0.1, noise 1e-3, float32.")
    teacher, data = TRUTH.sample(10_000, 0.5, seed=0)
    F, y = data.F.numpy(), data.y.numpy()
    X = np.asfortranarray(F)
    for penalty in 0.2, 0.03:
        compare_lasso(F, X, y, penalty)

    def error(estimate: np.ndarray) -> float:
        return float(np.square(estimate - teacher.numpy()).mean())

    def tuned() -> ta.Result:
        return ta.solve(ta.EM(ta.GAMP(GUESS)), ta.GLMData(F, y))

    start = time.perf_counter()
    theirs = linear_model.LassoCV(fit_intercept=False).fit(X, y)
    their_time, our_time = time.perf_counter() - start, seconds(tuned, 3)
    report("LassoCV", their_time, "s")
    report("  its error", error(theirs.coef_), "")
    report("AMP with EM", our_time, "s")
    report("  its error", error(tuned().mean.numpy()), "", at_most=error(theirs.coef_))
    report("  speed-up", their_time / our_time, "times", at_least=10)
    report(
        "AMPRegressor, which also standardises", seconds(lambda: AMPRegressor().fit(F, y), 1), "s"
    )


def compare_lasso(F: np.ndarray, X: np.ndarray, y: np.ndarray, penalty: float) -> None:
    """Each side runs at the loosest of its tolerances that gets within 1e-6 of the minimum."""
    layer, wide = ta.GAMP(ta.GLM(ta.priors.L1(penalty), ta.channels.Linear(1.0))), F.astype(float)

    def cost(x: np.ndarray) -> float:
        return 0.5 * np.square(y - wide @ x).sum() + penalty * np.abs(x).sum(dtype=float)

    def theirs(tol: float, X: np.ndarray = X) -> np.ndarray:
        options = {"fit_intercept": False, "copy_X": False, "tol": tol}
        return linear_model.Lasso(penalty / len(y), **options).fit(X, y).coef_

    def ours(tol: float) -> np.ndarray:
        return ta.solve(layer, ta.GLMData(F, y), tol=tol).mean.numpy()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the loosest tolerances stop short, and say so
        goal = (1 + 1e-6) * cost(theirs(1e-6))
        mine, other = (next(t for t in TOLERANCES if cost(f(t)) <= goal) for f in (ours, theirs))
    report(f"LASSO at penalty {penalty}, by AMP", seconds(lambda: ours(mine), 3), "s")
    for layout, array in ("the same array", F), ("a column-major copy, made beforehand", X):
        speed_up = ratio(functools.partial(theirs, other, array), lambda: ours(mine), 5)
        report(f"  speed-up over Lasso on {layout}", speed_up, "times", at_least=1)


def run_tables() -> None:
    print("Means over 5 shuffled folds. scikit-learn's models get standardised features")
    for name in "breast_cancer", "digits, odd or even", "digits", "wine", "diabetes":
        X, y = getattr(datasets, f"load_{name.partition(',')[0]}")(return_X_y=True)
        y = y % 2 if "," in name else y
        rivals = [linear_model.RidgeCV(np.logspace(-3, 3, 13)), linear_model.LassoCV()]
        ours, scores = AMPRegressor(), ["r2"]
        if name != "diabetes":
            ours, scores = AMPClassifier(), ["accuracy", "neg_log_loss"]
            rivals = [linear_model.LogisticRegressionCV(max_iter=5000, scoring="neg_log_loss")]
        for model in ours, *rivals:
            whole = model if model is ours else make_pipeline(StandardScaler(), model)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                found = cross_validate(
                    whole, X, y, cv=KFold(shuffle=True, random_state=0), scoring=scores
                )
            report(f"{name}, {type(model).__name__}", found["fit_time"].mean(), "s")
            for score in scores:
                report(f"  {score}", found[f"test_{score}"].mean(), "")
    run_small()
    run_wide()


def run_small() -> None:
    print("The time of AMPClassifier over that of LogisticRegressionCV, both at their defaults")
    source, y = np.random.default_rng(0), np.repeat(range(8), [143, 77, 52, 35, 15, 5, 5, 5])
    tables = {
        "337 rows, 7 columns, 8 uneven classes": (
            1.3 * source.normal(size=(8, 7))[y] + source.normal(size=(len(y), 7)),
            y,
        ),
        "iris": datasets.load_iris(return_X_y=True),
        "wine": datasets.load_wine(return_X_y=True),
    }
    for name, (X, y) in tables.items():
        rival = make_pipeline(StandardScaler(), linear_model.LogisticRegressionCV())
        ours, theirs = (functools.partial(model.fit, X, y) for model in (AMPClassifier(), rival))
        with warnings.catch_warnings(action="ignore"):
            report(name, ratio(ours, theirs, repeats=3), "", at_most=5)


def run_wide(m: int = 100, n: int = 2000, seeds: int = 4) -> None:
    print(f"{m} rows, {n} columns, five weights of +-1, noise 0.25. Means over {seeds} tables")
    for columns in "independent", "one shared factor", "neighbours at 0.9":
        found: dict[str, list[tuple[float, int, int]]] = {}
        for seed in range(seeds):
            source = np.random.default_rng(seed)
            X, weights = wide_table(source, m + 1000, n, columns), np.zeros(n)
            weights[source.choice(n, 5, replace=False)] = source.choice([-1, 1], 5)
            y = X @ weights + 0.5 * source.normal(size=len(X))
            for model in AMPRegressor(), linear_model.LassoCV(tol=1e-3):
                model.fit(X[:m], y[:m])
                chosen = getattr(model, "inclusion_", model.coef_ != 0) > 0.5
                counts = chosen[weights != 0].sum(), chosen[weights == 0].sum()
                row = model.score(X[m:], y[m:]), *counts
                found.setdefault(type(model).__name__, []).append(row)
        for name, rows in found.items():
            score, right, wrong = np.mean(rows, 0)
            report(f"{columns}, {name}: R^2", score, "")
            report("  true columns chosen", right, "")
            report("  other columns chosen", wrong, "")


def wide_table(source: np.random.Generator, m: int, n: int, columns: str) -> np.ndarray:
    X = source.normal(size=(m, n))
    if columns == "one shared factor":
        return (X + source.normal(size=(m, 1))) / 2**0.5
    if columns == "neighbours at 0.9":
        for j in range(1, n):
            X[:, j] = 0.9 * X[:, j - 1] + (1 - 0.9**2) ** 0.5 * X[:, j]
    return X
