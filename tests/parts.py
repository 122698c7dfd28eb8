"""Every prior and channel. A new one added here joins all the contract tests."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchamp import channels, priors


def probit(y, z):
    return torch.special.log_ndtr(2 * y * z)


def three_levels(y, z):
    level = (z > 0.5).double() - (z < -0.3).double()
    return torch.where(y == level, 0.9, 0.05 + 0 * z).log()


def either_unit(y, z):
    return torch.where(y * z.amax(-1) > 0, 0.95, 0.05 + 0 * y).log()


def gaussian_noise(y, z):
    return -((y - z) ** 2) / 0.1


def continuous_custom():
    return channels.Custom(gaussian_noise, sampler=lambda z: z + 0.05**0.5 * torch.randn_like(z))


PRIORS = [
    priors.Gaussian(),
    priors.Gaussian(0.5, 2.0),
    priors.Rademacher(),
    priors.GaussBernoulli(0.2),
    priors.GaussBernoulli(0.3, mean=1.0, variance=0.5),
    priors.Discrete([-1, 0, 2], [0.3, 0.6, 0.1]),
    priors.GaussianMixture([-1, 0.5], [0.2, 0.05], [0.4, 0.6]),
    priors.Laplace(0.7),
]
SCALAR_CHANNELS = [
    channels.Sign(),
    channels.Sign(noise=0.2, flip=0.05),
    channels.Door(),
    channels.Door(0.1),
    channels.Door(1.0, noise=0.05, flip=0.02),
    channels.Linear(),
    channels.Linear(0.1),
    channels.Abs(),
    channels.Abs(0.05),
    channels.ReLU(),
    channels.ReLU(0.05),
    channels.Logistic(),
    channels.Logistic(gain=8.0),
    channels.Custom(probit),
    channels.Custom(three_levels, labels=(-1, 0, 1), kinks=(-0.3, 0.5)),
    continuous_custom(),
]
VECTOR_CHANNELS = [
    channels.Committee(2),
    channels.Committee(3),
    channels.Committee(4),
    channels.Parity(2),
    channels.Parity(3),
    channels.SoftCommittee(2),
    channels.SoftCommittee(2, "relu", 0.1, weights=[1, -0.5]),
    channels.SoftCommittee(3, "tanh", 0.2),
    channels.Custom(either_unit, kinks=[0], k=2),
]
CHANNELS = SCALAR_CHANNELS + VECTOR_CHANNELS

each_prior = pytest.mark.parametrize("prior", PRIORS, ids=repr)
each_channel = pytest.mark.parametrize("channel", CHANNELS, ids=repr)
each_scalar_channel = pytest.mark.parametrize("channel", SCALAR_CHANNELS, ids=repr)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])


def f64(value):
    return torch.as_tensor(value, dtype=torch.float64)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


class OneDevice(TorchDispatchMode):
    """The meta device accepts CPU operands that CUDA would reject."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [
            t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.dim()
        ]
        assert len({t.device for t in tensors}) <= 1, func
        return func(*args, **(kwargs or {}))
