"""What every form of F must do, against the plain tensor that it stands for."""

import pytest
import torch
from torch.testing import assert_close

import torchamp as ta
from tests.guards import StaysOnDevice
from tests.parts import each_dtype, each_operator, seeded
from torchamp._products import Products
from torchamp._units import units_for

MODELS = [
    ta.GLM(ta.priors.Rademacher(), ta.channels.Sign(noise=0.1)),
    ta.GLM(ta.priors.Gaussian(), ta.channels.Abs(0.1)),
    ta.GLM(ta.priors.Gaussian(), ta.channels.Committee(2)),
]


def problem(build, model, n, dtype, batch=()):
    """Data with the operator, and with its entries."""
    teacher, data = model.sample(n, 3.0, 0, batch=batch, shared_matrix=True, dtype=dtype)
    operator = build(data.F).to(dtype)
    F = operator.to_dense()
    y = model._labelled(F, teacher, 0).y
    return ta.GLMData(operator, y), ta.GLMData(F, y)


@each_operator
@each_dtype
@pytest.mark.parametrize(("own", "batch", "k"), [((), (), 1), ((), (3,), 2), ((2,), (3, 2), 1)])
def test_products(build, dtype, own, batch, k):
    operator, units = build(torch.randn(*own, 21, 37, generator=seeded())).to(dtype), units_for(k)
    F, products = operator.to_dense(), Products(operator, units)
    a, g = (torch.randn(*batch, size, k, generator=seeded(1), dtype=dtype) for size in (37, 21))
    assert_close(products.multiply(units.vectors(a)), units.vectors(F @ a))
    assert_close(products.multiply_transposed(units.vectors(g)), units.vectors(F.mT @ g))
    assert_close(operator._row_squares(), F.square().sum(-1))
    assert_close(operator._column_squares(), F.square().sum(-2))


@each_operator
@pytest.mark.parametrize("model", MODELS, ids=lambda model: repr(model.channel))
@pytest.mark.parametrize(("backend", "batch"), [("torch", (2,)), ("numba", ())])
def test_runs_agree(build, model, backend, batch):
    layer, pair = ta.GAMP(model, backend=backend), problem(build, model, 101, torch.float32, batch)
    found, expected = (ta.solve(layer, data, max_steps=5, tol=0) for data in pair)
    assert_close(found.mean, expected.mean, rtol=0, atol=1e-3)
    assert_close(found.predict(pair[0].F), found.predict(pair[1].F), rtol=0, atol=1e-4)


@each_operator
def test_gradients(build):
    data, _ = problem(build, MODELS[0], 8, torch.float64)

    def estimate(damping):
        return ta.solve(ta.GAMP(MODELS[0], damping=damping), data, max_steps=3, tol=0).mean

    damping = torch.tensor(0.2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(estimate, damping)


@each_operator
@each_dtype
def test_steps_stay_on_the_device(build, dtype):
    data, layer = problem(build, MODELS[0], 20, dtype)[0].to("meta"), ta.GAMP(MODELS[0])
    state = layer(layer.init(data), data)
    with StaysOnDevice():
        state = layer(state, data)
    assert (state.mean.is_meta, state.mean.dtype) == (True, dtype)
