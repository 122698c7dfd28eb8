"""The binary perceptron's thresholds, against bisection on iterated state evolution."""

import math
import time
from collections.abc import Callable

import numpy as np
from scipy import integrate, special

import theory
import torchamp as ta
from benchmarks._timing import report, seconds

PRECISION = 1e-6


def average(function: Callable[[float], float]) -> float:
    """Over a standard normal."""
    total = integrate.quad(lambda z: function(z) * math.exp(-z * z / 2), -10, 10, points=[0])[0]
    return total / math.sqrt(2 * math.pi)


def iterate_to_fixed_point(alpha: float) -> tuple[float, float]:
    """(m, mh), where m = 1 stands for perfect recovery."""
    m = 0.0
    while True:
        slope = math.sqrt(m / (1 - m))

        def squared_score(v: float, slope: float = slope) -> float:
            return math.exp(-((slope * v) ** 2) - special.log_ndtr(slope * v)) / math.pi

        mh = alpha * average(squared_score) / (1 - m)
        m, previous = average(lambda z, mh=mh: math.tanh(mh + math.sqrt(mh) * z)), m
        if m > 0.99:
            return 1.0, mh
        # At a distance d past the threshold, the smallest step is about d / 3.
        if abs(m - previous) < 0.1 * PRECISION:
            return m, mh


def is_past_it(alpha: float) -> bool:
    m, mh = iterate_to_fixed_point(alpha)
    if m == 1:
        return True
    slope = math.sqrt(m / (1 - m))
    prior = average(lambda z: math.log(math.cosh(mh + math.sqrt(mh) * z))) - mh / 2
    channel = 2 * average(lambda v: special.ndtr(slope * v) * special.log_ndtr(slope * v))
    return prior + alpha * channel - m * mh / 2 < -math.log(2)


def bisect(is_past: Callable[[float], bool], low: float = 1.0, high: float = 2.0) -> float:
    while high - low > PRECISION:
        middle = (low + high) / 2
        low, high = (low, middle) if is_past(middle) else (middle, high)
    return (low + high) / 2


def perceptron() -> ta.GLM:
    """A new model each time, since theory remembers the ones that it has seen."""
    return ta.GLM(ta.priors.Rademacher(), ta.channels.Sign())


def run() -> None:
    print("The binary perceptron's thresholds")
    start = time.perf_counter()
    slow = bisect(is_past_it), bisect(lambda alpha: iterate_to_fixed_point(alpha)[0] == 1)
    baseline = time.perf_counter() - start
    found = theory.thresholds(perceptron())
    difference = max(abs(found.it - slow[0]), abs(found.algorithmic - slow[1]))

    fast = seconds(lambda: theory.thresholds(perceptron()))
    curve = seconds(lambda: theory.bayes_optimal(perceptron(), np.linspace(0.01, 2, 200)))
    report("theory.thresholds", fast, "s", at_most=0.1)
    report("bisection on state evolution with scipy.integrate.quad", baseline, "s")
    report("  their difference", difference, "", at_most=PRECISION)
    report("  speed-up", baseline / fast, "times", at_least=100)
    report("a 200-point curve with all errors, over the thresholds", curve / fast, "times")
