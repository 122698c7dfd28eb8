"""Low-density parity-check codes on three binary channels."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchamp._core.arguments import as_choice, as_count, as_number
from torchamp._core.tensors import as_tensor
from torchamp._factor_graphs import binary_algebra, ensembles
from torchamp._factor_graphs.factors import Parity
from torchamp._factor_graphs.graph import FactorGraph
from torchamp._factor_graphs.model import Draw, GraphModel

# The range of each channel's noise, and what it is.
_NOISES = {
    "erasure": ("[0, 1]", "probability of an erasure"),
    "flip": ("[0, 1]", "probability of a flip"),
    "gaussian": ("(0, inf)", "variance of the noise"),
}
_ROUNDING_OF_SHARES = 1e-3  # published degree distributions have as few as four digits
# Kept outside the model, since an encoder is far larger than its code, and is not worth saving.
_ENCODERS: weakref.WeakKeyDictionary["LDPC", binary_algebra.Solutions] = weakref.WeakKeyDictionary()


class LDPC(GraphModel):
    """A random word that satisfies sparse parity checks, sent through a noisy channel.

    With the parity-check matrix H::

        P(x | y) ~ [H x = 0 mod 2] prod_i P(y_i | x_i)

    Args:
        variable_degrees, check_degrees: a degree; or for an irregular code, a dict from each degree
            to its share of the edges. For a code of your own, use `from_matrix`.
        channel: "erasure" or "flip", whose `noise` is a probability; or "gaussian", which sends
            bit 0 as +1 and bit 1 as -1, and whose `noise` is a variance.

    References:
        Richardson and Urbanke, IEEE Trans. Inf. Theory 47, 599.

    >>> LDPC(3, 6).rate
    0.5
    """

    control_name = "noise"
    control_helps = False
    _stops_at_a_codeword = True
    _checks: tuple[Tensor, ...] | None = None  # of a given code: its rows, for each degree
    _length: int | None = None

    def __init__(
        self,
        variable_degrees: int | Mapping[int, float] = 3,
        check_degrees: int | Mapping[int, float] = 6,
        channel: str = "erasure",
    ) -> None:
        super().__init__()
        self._describe(variable_degrees, check_degrees, channel)
        if self.rate <= 0:
            raise ValueError(
                f"These degrees give the rate {self.rate:.3g}, with no bits left for a message. "
                "The checks need the higher degree, as in LDPC(3, 6)."
            )

    @classmethod
    def from_matrix(cls, matrix: Any, channel: str = "gaussian") -> Self:
        """Build one code. Its theory is that of random codes with the same degrees.

        Args:
            matrix: H, dense or sparse, with a row for each check. Its rank need not be full.

        Returns:
            The code, which can also `encode`.

        >>> hamming = [[1, 1, 0, 1, 1, 0, 0], [1, 0, 1, 1, 0, 1, 0], [0, 1, 1, 1, 0, 0, 1]]
        >>> LDPC.from_matrix(hamming).encode([1, 0, 1, 1]).tolist()
        [1, 0, 1, 1, 0, 1, 0]
        """
        import scipy.sparse

        dense_or_sparse = matrix if scipy.sparse.issparse(matrix) else np.asarray(matrix)
        rows = scipy.sparse.csr_array(dense_or_sparse, copy=True)
        rows.sum_duplicates()
        rows.eliminate_zeros()
        if rows.ndim != 2 or not rows.nnz or (rows.data != 1).any():
            raise ValueError("matrix must hold zeros and some ones, with a row for each check.")
        degrees, code = np.diff(rows.indptr), cls()
        code._describe(_edge_shares(np.bincount(rows.indices)), _edge_shares(degrees), channel)
        by_degree = (rows[degrees == d].indices.reshape(-1, d) for d in code.check_degrees)
        code._checks = tuple(torch.from_numpy(part).long() for part in by_degree)
        code._length = rows.shape[1]
        return code

    @property
    def length(self) -> int | None:
        """N for a given code, and None for an ensemble."""
        return self._length

    @property
    def rate(self) -> float:
        """The share of bits that carry the message. An ensemble's is 1 - checks / bits."""
        if (message_bits := self.message_bits) is not None:
            return len(message_bits) / self._given()[1]
        bits, checks = (
            sum(share / degree for degree, share in side.items())
            for side in (self.variable_degrees, self.check_degrees)
        )
        return 1 - checks / bits

    @property
    def message_bits(self) -> Tensor | None:
        """Where `encode` puts the message. None for an ensemble, or a code too large to encode."""
        encoder = self._encoder()
        return None if encoder is None else torch.from_numpy(encoder.free)

    def sample(
        self,
        n: int | None,
        noise: float,
        seed: int | None = None,
        *,
        batch: int | Sequence[int] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, FactorGraph]:
        """Send a random word. A batch holds frames of one code.

        Without an encoder the word is any word, and each check is told its sum. On these channels
        that gives the same errors as a random codeword.

        Args:
            n: the number of bits, or None for a given code.
            noise: the channel's probability or variance.
            seed, batch, device, dtype: as in `GLM.sample`.

        Returns:
            The word, one-hot, (*batch, N, 2), and the data for decoding it.
        """
        noise, n = self._as_noise(noise), as_count("n", self._length if n is None else n, 2)
        if self._length not in (None, n):
            raise ValueError(f"This code has {self._length} bits, not {n}. Pass n=None.")
        edges = n / sum(share / degree for degree, share in self.variable_degrees.items())
        draw = self._draw((n, math.ceil(edges)), seed, batch, device, dtype)
        checks = self._checks or self._random_checks(n, draw)
        message_bits = self.message_bits
        size = (*draw.batch, n if message_bits is None else len(message_bits))
        word = torch.from_numpy(draw.source.integers(2, size=size, dtype=np.uint8))
        if message_bits is None:
            factors = [Parity(rows, word[..., rows].sum(-1) % 2) for rows in checks]
        else:
            word, factors = self.encode(word), [Parity(rows) for rows in checks]
        signs = 1 - 2 * word.double()
        if self.channel == "gaussian":
            signs += math.sqrt(noise) * torch.from_numpy(draw.source.standard_normal(word.shape))
        else:
            is_hit = torch.from_numpy(draw.source.random(word.shape) < noise)
            signs = torch.where(is_hit, 0 if self.channel == "erasure" else -signs, signs)
        fields = draw.tensor(self._fields(signs, noise))
        return self._one_hot(word, draw), FactorGraph(fields, factors)

    def encode(self, message: Any) -> Tensor:
        """Complete a message to the word x with H x = 0 mod 2.

        Args:
            message: zeros and ones, (*batch, K), which go in the places `message_bits`.

        Returns:
            The codeword, (*batch, N).
        """
        n, encoder = self._given()[1], self._encoder()
        if encoder is None:
            raise ValueError(
                f"This code is too large to encode: checks^2 * bits is above "
                f"{binary_algebra.MOST_WORK:.0e}. `sample` and `received` work without that."
            )
        message = as_tensor("message", message)
        if message.shape[-1:] != encoder.free.shape or ((message != 0) & (message != 1)).any():
            raise ValueError(f"message must end in an axis of {len(encoder.free)} zeros and ones.")
        words = encoder.completed(message.reshape(-1, len(encoder.free)).cpu().numpy())
        return (
            torch.from_numpy(words.astype(np.int64, "C"))
            .view(*message.shape[:-1], n)
            .to(message.device)
        )

    def received(self, values: Any, noise: float) -> FactorGraph:
        """Turn what came out of the channel into data for decoding.

        Args:
            values: (*batch, N). Bits, with NaN for an erasure; or for the Gaussian channel, real
                numbers. Bits from that channel are taken for hard decisions.
            noise: the channel's probability or variance.

        Returns:
            The code's checks, with the fields ln P(bit | its value).
        """
        (checks, n), noise = self._given(), self._as_noise(noise)
        given = as_tensor("values", values)
        values = given if given.is_floating_point() else given.to(torch.get_default_dtype())
        if values.shape[-1:] != (n,):
            raise ValueError(f"values must end in an axis of {n}, got {tuple(values.shape)}.")
        is_erased = values.isnan() & (self.channel == "erasure")
        is_bit = (values == 0) | (values == 1) | is_erased
        if not (values.isfinite() if self.channel == "gaussian" else is_bit).all():
            raise ValueError(
                f"The {self.channel} channel cannot give these values. It takes finite numbers if "
                "it is Gaussian, and otherwise 0 and 1, with NaN for an erasure."
            )
        signs = (1 - 2 * values).nan_to_num(0)
        if self.channel == "gaussian" and _are_bits(given):  # the amplitude with the same log odds
            tails = torch.special.log_ndtr(noise**-0.5 * values.new_tensor([1, -1]))
            signs = signs * noise / 2 * (tails[0] - tails[1])
        elif self.channel == "gaussian":
            signs = values
        return FactorGraph(self._fields(signs, noise), [Parity(rows) for rows in checks])

    def extra_repr(self) -> str:
        sides = (self.variable_degrees, self.check_degrees)
        degrees = ", ".join(str(side if len(side) > 1 else next(iter(side))) for side in sides)
        shape = degrees if self._length is None else f"{self._length} bits"
        return f"{shape}, channel={self.channel!r}"

    def fingerprint(self) -> list[float]:
        """Identify a given code.

        Returns:
            A sum over each degree's checks that changes with any of its ones.
        """
        return [float(rows.double().add(1).log().prod(-1).sum()) for rows in self._checks or ()]

    def _describe(self, variable_degrees: Any, check_degrees: Any, channel: str) -> None:
        self.variable_degrees = _as_degrees("variable_degrees", variable_degrees)
        self.check_degrees = _as_degrees("check_degrees", check_degrees)
        self.channel = as_choice("channel", channel, _NOISES)
        self.control_label = _NOISES[channel][1]

    def _as_noise(self, noise: Any) -> float:
        interval, meaning = _NOISES[self.channel]
        return as_number("noise", noise, interval, f"It is the {meaning}.")

    def _fields(self, signs: Tensor, noise: float) -> Tensor:
        """ln P(bit | what was received), which is positive for 0, negative for 1, or erased."""
        if self.channel == "gaussian":
            log_odds = 2 * signs / noise
        else:
            trust = torch.logit(signs.new_tensor(1.0 if self.channel == "erasure" else 1 - noise))
            log_odds = torch.where(signs == 0, 0, signs * trust)
        return torch.nn.functional.logsigmoid(torch.stack([log_odds, -log_odds], -1))

    def _random_checks(self, n: int, draw: Draw) -> tuple[Tensor, ...]:
        found = ensembles.code_checks(draw.source, n, self.variable_degrees, self.check_degrees)
        return tuple(map(torch.from_numpy, found))

    def _given(self) -> tuple[tuple[Tensor, ...], int]:
        if self._checks is None or self._length is None:
            raise TypeError(f"{self} is an ensemble. For one code, use LDPC.from_matrix.")
        return self._checks, self._length

    def _encoder(self) -> binary_algebra.Solutions | None:
        if self._checks is None or self._length is None:
            return None
        if not binary_algebra.is_affordable(sum(map(len, self._checks)), self._length):
            return None
        if self not in _ENCODERS:
            found = binary_algebra.solutions(incidence(self._checks, self._length))
            if not len(found.free):
                raise ValueError(
                    "Only the zero word satisfies these checks. Is the matrix transposed? It needs "
                    "a row for each check."
                )
            _ENCODERS[self] = found
        return _ENCODERS[self]


def _are_bits(values: Tensor) -> bool:
    """Noise would not leave every amplitude at exactly 0 or 1, but a test might send all as +1."""
    if values.dtype == torch.bool or not (values == 1).all():
        return bool(((values == 0) | (values == 1)).all())
    if values.is_floating_point():
        return False
    raise ValueError(
        "These values are all the integer 1, which may be the bit 1 or the amplitude of the bit 0. "
        "Pass bits as booleans, or amplitudes as floats."
    )


def incidence(checks: Sequence[Tensor], n: int) -> Any:
    """The sparse matrix with a row for each check, and a one for each of its variables."""
    import scipy.sparse

    degrees = np.concatenate([np.full(len(rows), rows.shape[-1]) for rows in checks])
    columns = np.concatenate([rows.flatten().cpu().numpy() for rows in checks])
    entries = (np.ones(len(columns), np.uint8), columns, np.append(0, degrees.cumsum()))
    return scipy.sparse.csr_array(entries, shape=(len(degrees), n))


def _as_degrees(name: str, given: Any) -> dict[int, float]:
    shares = {
        as_count(f"Each degree of {name}", degree): as_number(f"A share of {name}", share, "[0, 1]")
        for degree, share in (given.items() if isinstance(given, Mapping) else [(given, 1.0)])
    }
    if abs((total := sum(shares.values())) - 1) > _ROUNDING_OF_SHARES:
        raise ValueError(f"{name} gives shares of the edges, which must sum to 1, not {total:.6g}.")
    return {degree: shares[degree] / total for degree in sorted(shares) if shares[degree]}


def _edge_shares(node_degrees: np.ndarray) -> dict[int, float]:
    degrees, counts = np.unique(node_degrees[node_degrees > 0], return_counts=True)
    return dict(zip(degrees.tolist(), degrees * counts / node_degrees.sum(), strict=True))
