"""Triton's kernels: on a GPU or in its interpreter, and compiled for sm_90. See `make triton`."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torchamp as ta
from tests.support.parts import seeded
from torchamp import channels, priors
from torchamp._kernels import gpu
from torchamp.operators import _device_sweep

triton = pytest.importorskip("triton")
dense = pytest.importorskip("torchamp._kernels.triton_dense")
factors = pytest.importorskip("torchamp._kernels.triton_factors")

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED or not torch.cuda.is_available() else "cuda"
runs = pytest.mark.skipif(DEVICE == "cpu" and not IS_INTERPRETED, reason="nothing runs a kernel")
compiles = pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter compiles nothing")


@pytest.fixture
def launched(monkeypatch):
    names, run = set(), gpu.run
    monkeypatch.setattr(gpu, "run", lambda name, *rest: names.add(name) or run(name, *rest))
    return names


@runs
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.float32])
@pytest.mark.parametrize(("m", "n", "count"), [(1, 1, 1), (37, 600, 1), (1030, 70, 3), (20, 90, 8)])
def test_products(m, n, count, dtype):
    F = torch.randint(-127, 128, (m, n), generator=seeded()).to(DEVICE, dtype)
    for transpose, matrix in (False, F.T), (True, F):
        x = torch.randint(-2, 3, (count, len(matrix)), generator=seeded(1)).to(DEVICE).float()
        assert torch.equal(dense.product(F, x, transpose)[0].double(), x.double() @ matrix.double())


@runs
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(
    "channel", [channels.Sign(), channels.Linear(0.01), channels.Door(0.4), channels.Committee(3)]
)
def test_a_run_is_that_of_plain_torch(channel, bits, launched):
    model = ta.GLM(priors.Gaussian(0.3), channel)
    _, data = model.sample(50, 1.5, seed=0, bits=bits, device=DEVICE)
    found, expected = (
        ta.solve(ta.GAMP(model, backend=backend), data, max_steps=4, tol=0).mean
        for backend in ("triton", "torch")
    )
    assert_close(found, expected, rtol=0, atol=1e-4)
    assert ("factors" if channel.k > 1 else "sweep") in launched


def swept(n, channel):
    _, data = ta.GLM(priors.Gaussian(), channel).sample(n, 40 / n, seed=0, device=DEVICE)
    a, V = torch.randn(n, generator=seeded()).to(DEVICE), data.y.new_full((1,), 0.01)
    table = _device_sweep._tabulate(channel, data.y, V, 600 * V[0])
    omega = data.F @ a - 0.1
    g = channel.score(data.y, omega, V)[0]
    return (data.F, torch.ones_like(g), a, torch.full_like(g, 0.1), table), (omega, g, g @ data.F)


@runs
@pytest.mark.parametrize("channel", [channels.Sign(flip=0.1), channels.Linear(0.1)])
def test_the_table_alone_is_right_so_that_few_rows_are_read_again(channel):
    arguments, expected = swept(100, channel)
    found = dense.sweep(*arguments)
    assert_close(found, expected, rtol=1e-5, atol=1e-4)
    table, V = arguments[-1], found[0].new_full((1,), 0.01)
    y = table.centres if channel.labels is None else 2.0 * table.curves - 1
    assert _device_sweep._is_wrong(found[1], channel.score(y, found[0], V)[0]).sum() <= 2


@pytest.mark.skipif(not IS_INTERPRETED, reason="needs programs that run in turn")
def test_programs_that_share_a_row(monkeypatch):
    """In turn, they cannot wait for each other. But a second launch finds the sums of the first."""
    mailbox = dense._mailbox(40, 4, torch.empty(0))
    for name, value in {"_WIDEST": 32, "_PATIENCE": 2, "_mailbox": lambda *_: mailbox}.items():
        monkeypatch.setattr(dense, name, value)
    arguments, expected = swept(90, channels.Sign())
    assert all(part.isnan().any() for part in dense.sweep(*arguments))
    assert_close(dense.sweep(*arguments), expected, rtol=1e-5, atol=1e-3)


@runs
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("channel", [channels.Committee(4), channels.SoftCommittee(3, "relu", 2.0)])
def test_committees(channel, dtype, launched):
    omega = torch.randn(5, channel.k, generator=seeded()).to(DEVICE, dtype)
    y, V = channel.sample(omega), (0.5 * torch.eye(channel.k) - 0.08).to(omega)
    found, expected = (channel._tabulated(y, omega, V, dtype, k)[0] for k in ("triton", "torch"))
    assert launched == {"factors"}
    assert_close(found, expected)


def spilled(kernel, types, tiles):
    """For an H100. Returns the bytes that a thread spills from its registers."""
    constants = {name: value for name, value in tiles.items() if name.isupper()}
    signature = dict(zip(kernel.arg_names, types.split(), strict=False))
    signature |= dict.fromkeys(constants, "constexpr")
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    source = triton.compiler.ASTSource(kernel, signature, constants)
    built = triton.compile(source, target, {name: tiles[name] for name in tiles.keys() - constants})
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(built.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@compiles
@pytest.mark.parametrize("entry", ["*i8", "*i16", "*fp32"])
def test_the_dense_kernels_compile(entry):
    types = f"{entry} *fp32 *fp32 i32 i32 i32"
    for count in 1, 8:
        tiles = dense.product_tiles(count)
        assert spilled(dense._multiply, types, tiles) == 0
        assert spilled(dense._combine, types, tiles | {"SPAN": dense._SPAN}) == 0
    types = f"{entry} {'*fp32 ' * 3} *i32 {'*fp32 ' * 7} *i32 i32 i32"
    for n in 2000, 50_000:
        assert spilled(dense._sweep, types, dense.sweep_tiles(n) | {"KNOTS": 1025}) == 0


@compiles
@pytest.mark.parametrize(
    ("k", "real", "orders", "has_phase"),
    [(3, "*fp32", 7, False), (15, "*fp32", 7, False), (5, "*fp32", 7, True), (4, "*fp64", 9, True)],
)
def test_the_committees_kernel_compiles(k, real, orders, has_phase):
    types = f"{real} {real} {'*fp64 ' * 5} *i64 *fp64 {f'{real} ' * 4} {'i32 ' * 5}"
    tiles = factors.factor_tiles(k, orders, has_phase)
    assert spilled(factors._factors, types, tiles) <= 64  # a sine needs some
