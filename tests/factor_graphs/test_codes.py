import itertools
import math

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import torch
from torch.testing import assert_close

import torchamp as ta
from torchamp._engine.loop import solve_quietly
from torchamp._factor_graphs import binary_algebra
from torchamp._factor_graphs.codes import incidence

HAMMING = [[1, 1, 0, 1, 1, 0, 0], [1, 0, 1, 1, 0, 1, 0], [0, 1, 1, 1, 0, 0, 1]]


def matrix_of(data):
    return incidence([group.variables for group in data.factors], len(data.fields)).toarray()


@pytest.mark.parametrize("seed", range(10))
def test_the_encoder_gives_every_codeword_once(seed):
    matrix = np.random.default_rng(seed).integers(2, size=(5, 11))
    matrix = np.vstack([matrix, matrix[0] ^ matrix[1], 0 * matrix[0]])  # so its rank is not full
    words = np.array(list(itertools.product(range(2), repeat=11)))
    codewords = words[~(words @ matrix.T % 2).any(-1)]
    code = ta.LDPC.from_matrix(matrix)
    messages = torch.tensor(list(itertools.product(range(2), repeat=len(code.message_bits))))
    encoded = code.encode(messages)
    assert sorted(encoded.tolist()) == codewords.tolist()
    assert torch.equal(encoded[:, code.message_bits], messages)
    assert code.rate == math.log2(len(codewords)) / 11
    # A bit is in the message if it adds to the number of ways in which a codeword can begin.
    beginnings = [len(np.unique(codewords[:, :i] @ 2 ** np.arange(i))) for i in range(12)]
    assert code.message_bits.tolist() == np.flatnonzero(np.diff(beginnings)).tolist()


def test_a_long_code_is_encoded_with_little_elimination():
    matrix = scipy.sparse.csr_array(matrix_of(ta.LDPC(3, 6).sample(2000, 0.1, seed=0)[1]))
    found = binary_algebra.solutions(matrix)
    words = found.completed(np.random.default_rng(0).integers(2, size=(9, len(found.free))))
    assert len(found.free) == 1000
    assert len(found.pivots) < 1000 / 8
    assert words.any(1).all()
    assert not (matrix @ words.T % 2).any()


def test_an_irregular_code_has_its_degrees():
    bits, checks, n = {2: 0.106257, 3: 0.486659, 11: 0.01039, 20: 0.396694}, {8: 0.5, 9: 0.5}, 2000
    matrix = matrix_of(ta.LDPC(bits, checks).sample(n, 0.1, seed=0)[1])
    found = ta.LDPC.from_matrix(matrix)
    assert found.variable_degrees == pytest.approx(bits, abs=20 / n)
    assert {d: found.check_degrees[d] for d in checks} == pytest.approx(checks, abs=40 / n)


@pytest.mark.parametrize("noise", [0.38, 0.48])
def test_erasures_are_filled_as_by_peeling(noise):
    model = ta.LDPC(3, 6)
    teacher, data = model.sample(600, noise, seed=0)
    matrix, is_erased = matrix_of(data), data.fields.isfinite().all(-1).numpy()
    while (lone := matrix[(matrix & is_erased).sum(1) == 1]).size:
        is_erased = is_erased & ~lone.any(0)
    result = solve_quietly(ta.BP(model), data)
    assert result.status is (ta.Status.UNRELIABLE if is_erased.any() else ta.Status.CONVERGED)
    expected = torch.where(torch.tensor(is_erased)[:, None], 0.5, teacher)
    assert_close(result.mean, expected, rtol=0, atol=1e-5)
    wrong = ta.metrics.evaluate(model, result, teacher).misclassification
    assert wrong.item() == pytest.approx(is_erased.mean() / 2)


@pytest.mark.parametrize(
    ("channel", "values"),
    [
        ("erasure", [math.nan, 0, 1, 1, math.nan, 1, 0]),
        ("flip", [1, 0, 1, 1, 1, 1, 0]),
        ("gaussian", [0.2, 1, -1, -1, 1, -1, 1]),
    ],
)
def test_a_received_word_is_mended(channel, values):
    code = ta.LDPC.from_matrix(HAMMING, channel)
    result = ta.solve(ta.BP(code), code.received(values, 0.1))
    assert result.mean.argmax(-1).tolist() == [1, 0, 1, 1, 0, 1, 0]
    with pytest.raises(ValueError, match="cannot give"):
        code.received([math.inf] * 7, 0.2)


@pytest.mark.parametrize(
    ("channel", "noise", "exact"),
    [
        ("flip", 0.2, 3 * 0.2**2 * 0.8 + 0.2**3),
        ("gaussian", 2.0, scipy.stats.norm.sf(math.sqrt(3 / 2))),
        ("erasure", 0.5, 0.5**3 / 2),
    ],
)
def test_error_rates_of_a_repetition_code(channel, noise, exact):
    code, frames = ta.LDPC.from_matrix([[1, 1, 0], [0, 1, 1]], channel), 10_000
    rates = ta.graphs.error_rates(code, [noise], failures=frames, max_frames=frames)
    assert abs(rates.bit_errors - exact) < 2 * np.ptp(rates.bit_interval) < 8 / math.sqrt(frames)
    test = scipy.stats.binomtest(round(frames * rates.frame_errors.item()), frames)
    assert rates.frame_interval[:, 0] == pytest.approx(test.proportion_ci(0.682689), rel=1e-5)


def test_dropping_finished_frames_changes_nothing():
    model, options = ta.LDPC(3, 6, "gaussian"), {"n": 96, "max_frames": 200, "max_steps": 20}
    quick = ta.graphs.error_rates(model, [0.1, 0.6], **options)
    with pytest.warns(ta.ConvergenceWarning):
        plain = ta.graphs.error_rates(
            model, [0.1, 0.6], lambda data: ta.solve(ta.BP(model), data, max_steps=20), **options
        )
    assert quick.bit_errors.tolist() == plain.bit_errors.tolist()
    assert quick.frame_errors[0] == 0 < quick.frame_interval[1, 0] < quick.frame_errors[1] < 1


def test_learned_min_sum_gains_on_plain_min_sum():
    code = ta.LDPC.from_matrix(matrix_of(ta.LDPC(4, 8).sample(64, 0.1, seed=0)[1]))
    net = ta.Unrolled(ta.BP(code, rule="min-sum"), depth=5)

    def errors():
        return ta.graphs.error_rates(code, [0.55], net, failures=1500, max_frames=1500).bit_interval

    before = errors()
    net.fit(code, 64, 0.55, steps=25, batch=32, lr=0.1)
    assert errors()[1] < before[0]
