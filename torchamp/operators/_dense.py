"""A stored F, served by compiled kernels where they pay and by plain torch elsewhere."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchamp._core.precision import full_precision
from torchamp._core.tracing import complex_type, is_plain_data, is_recorded, may_ask
from torchamp.operators._base import Operator

# Below this many entries a whole run takes less time than loading the kernels.
LARGE = 2**24
# Beyond this many vectors the BLAS, which also blocks for the cache, is the faster.
_MOST_VECTORS = 64
# Half the reading of a symmetric matrix pays until arithmetic takes over.
_MOST_VECTORS_FOR_A_TRIANGLE = 8
_MOST_VECTORS_FOR_TRITON = 8
_TRITON_TYPES = (torch.int8, torch.int16, torch.float32)
# A block should stay in a CPU's cache, and keep a GPU busy for longer than a launch takes.
_CPU_BLOCK, _DEVICE_BLOCK = 2**20, 2**24
# On AMD's processors, which alone have SSE4a, torch's BLAS gives one vector a single core.
_IS_AMD = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("sse4a")
_FEW_VECTORS = 4  # up to which it is twice as fast there with F on the left
# From so many entries on, it pays there to cut F into at least so many blocks.
_WORTH_BLOCKS, _LEAST_BLOCKS = 2**17, 8


class Dense(Operator):
    """Products take the dtype of their vectors. Entries of another are converted as they go."""

    _is_traceable = True

    def __init__(self, values: Tensor, is_symmetric: bool = False) -> None:
        self.values, self.is_symmetric = values, is_symmetric
        self.shape, self.dtype, self.device = values.shape, values.dtype, values.device

    def to_dense(self) -> Tensor:
        return self.values

    def _place(self, device: torch.device, precision: torch.dtype) -> Self:
        dtype = complex_type(precision) if self.dtype.is_complex else precision
        self.values, self.dtype, self.device = self.values.to(device, dtype), dtype, device
        return self

    def _times(self, rows: Tensor, transpose: bool, backend: str) -> Tensor:
        F = self.values
        if self._is_compiled(backend, rows) and rows.shape[-2] <= _MOST_VECTORS:
            from torchamp._kernels import dense as kernels

            kernel = kernels.multiply_transposed if transpose else kernels.multiply
            if self.is_symmetric and rows.shape[-2] <= _MOST_VECTORS_FOR_A_TRIANGLE:
                kernel = kernels.multiply_symmetric
            pairs = zip(
                F.reshape(-1, *F.shape[-2:]), rows.reshape(-1, *rows.shape[-2:]), strict=True
            )
            product = torch.stack([kernel(matrix, operand) for matrix, operand in pairs])
            return product.view(*rows.shape[:-1], -1)
        is_few = rows.shape[-2] <= _MOST_VECTORS_FOR_TRITON
        if not F.is_floating_point() and is_few and self._is_in_triton(backend, rows):
            return product_in_triton(F, rows, transpose)
        if F.dtype != rows.dtype:
            return self._by_blocks(rows, transpose, squared=False)
        with full_precision(rows):
            is_one = F.dim() == 2 and len(rows) == 1
            if _IS_AMD and is_one and not F.is_complex() and is_plain_data(F, rows):
                with np.errstate(all="ignore"):  # a run reports its own divergence
                    return torch.from_numpy(OnArrays(F).times(rows.numpy()[0], transpose)[None])
            # Conjugating the rows twice spares a copy of F.
            return (rows.conj() @ F).conj().resolve_conj() if transpose else times_rows(F, rows)

    def _squared_times(self, rows: Tensor, transpose: bool) -> Tensor:
        return self._by_blocks(rows, transpose, squared=True)

    def _row_squares(self) -> Tensor:
        return torch.linalg.vector_norm(self.values, dim=-1).square()

    def _column_squares(self) -> Tensor:
        F = self.values
        if is_plain_data(F) and F.is_floating_point() and F.shape.numel() < LARGE:
            return torch.from_numpy(np.einsum("...ij,...ij->...j", F.numpy(), F.numpy()))
        return super()._column_squares()

    def _for_kernels(self, backend: str, *operands: Tensor) -> tuple[Tensor, Tensor] | None:
        if not self._is_compiled(backend, *operands):
            return None
        return self.values, operands[0].new_ones(self.shape[-2])

    def _for_triton(self, backend: str, *operands: Tensor) -> tuple[Tensor, Tensor] | None:
        if not self._is_in_triton(backend, *operands):
            return None
        return self.values, operands[0].new_ones(self.shape[-2])

    def _backend_for(self, backend: str) -> str:
        """No Triton kernel has run on a GPU yet, so "auto" never chooses one."""
        F = self.values
        if backend == "auto":
            backend = "numba" if F.shape[-2:].numel() >= LARGE else "torch"
        if backend == "numba":
            can_serve = F.is_cpu and not F.is_complex() and F[(0,) * (F.dim() - 2)].is_contiguous()
        else:
            can_serve = F.dim() == 2 and F.dtype in _TRITON_TYPES and F.is_contiguous()
        return backend if can_serve else "torch"

    def _is_in_triton(self, backend: str, *operands: Tensor) -> bool:
        return (
            self._backend_for(backend) == "triton"
            and not torch.compiler.is_compiling()
            and all(operand.dtype == torch.float32 for operand in operands)
            and not is_recorded(self.values, *operands)
        )

    def _by_blocks(self, rows: Tensor, transpose: bool, squared: bool) -> Tensor:
        # Allocated first: small results kept between large temporaries would fragment the heap.
        out = rows.new_zeros(*rows.shape[:-1], self.shape[-1 if transpose else -2])
        with full_precision(rows):
            for span in row_blocks(self.values):
                block = self.values[..., span, :]
                block = (block.abs() if squared and block.is_complex() else block).to(rows.dtype)
                block = block.square() if squared else block
                if transpose:
                    out += rows[..., span] @ block.conj()
                else:
                    out[..., span] = rows @ block.mT
        return out

    def _is_compiled(self, backend: str, *operands: Tensor) -> bool:
        F = self.values
        return (
            self._backend_for(backend) == "numba" and may_ask(F) and not is_recorded(F, *operands)
        )


def product_in_triton(F: Tensor, rows: Tensor, transpose: bool) -> Tensor:
    from torchamp._kernels import gpu

    return gpu.run("product", F, rows, transpose)[0]


def times_rows(F: Tensor, rows: Tensor) -> Tensor:
    """rows @ F^T."""
    if _IS_AMD and F.is_cpu and 1 < rows.shape[-2] <= _FEW_VECTORS:
        return (F @ rows.mT).mT
    return rows @ F.mT


class OnArrays:
    """Products of one real matrix, which is plain data, with one NumPy vector at a time.

    Torch takes them, since NumPy's threads would fight with torch's for the cores. A batch of
    blocks of rows gets every core, even where a single product does not.
    """

    def __init__(self, F: Tensor) -> None:
        (m, n), count = F.shape, max(torch.get_num_threads(), _LEAST_BLOCKS)
        pays = _IS_AMD and m * n >= _WORTH_BLOCKS and F.is_contiguous()
        self.F, self.count, self.cut = F, count, m - m % count if pays else 0
        if self.cut:
            self.blocks, self.rest = F[: self.cut].view(count, -1, n), F.numpy()[self.cut :]
            self.columns = self.blocks.mT

    def times(self, x: np.ndarray, transpose: bool) -> np.ndarray:
        if not self.cut:
            return (self.F.T if transpose else self.F).mv(torch.from_numpy(x)).numpy()
        if transpose:
            parts = torch.from_numpy(x[: self.cut].reshape(self.count, 1, -1)).bmm(self.blocks)
            most = np.add.reduce(parts.numpy())[0]
            return most + x[self.cut :] @ self.rest if len(self.rest) else most
        most = torch.from_numpy(x).expand(self.count, 1, -1).bmm(self.columns).numpy().ravel()
        return np.concatenate([most, self.rest @ x]) if len(self.rest) else most


def row_blocks(F: Tensor) -> list[slice]:
    m, entries = F.shape[-2], _CPU_BLOCK if F.device.type == "cpu" else _DEVICE_BLOCK
    rows = max(entries * m // max(F.numel(), 1), 1)
    return [slice(first, first + rows) for first in range(0, m, rows)]
