"""Things that users store, each with a use of it. Only public names appear here.

`record.py` builds them with a release and stores them, with the outcome of each use. The tests
then open the stored things with today's code, and repeat the uses. Every release can build these.
"""

import dataclasses
import enum

import numpy as np
import torch
from torch import nn

import theory
import torchamp as ta
from torchamp import channels, operators, priors
from torchamp.estimators import AMPClassifier, AMPRegressor

DOUBLE = {"dtype": torch.float64}
CURVE = {"n": 40, "alphas": [1.0, 2.5], "seeds": 2, "dtype": "float64"}
SPIKED_CURVE = {"n": 40, "noises": [0.2, 0.5], "seeds": 2, "dtype": "float64"}
COMPARE = {**CURVE, "epochs": 3, "depth": 2, "unrolled_steps": 1}


def probit(y, z):
    return torch.special.log_ndtr(2 * y * z)


def either_unit(y, z):
    return torch.where(y * z.amax(-1) > 0, 0.95, 0.05 + 0 * y).log()


class Scaled(priors.Prior):
    """A user's prior, written before priors declared their ranges."""

    def __init__(self, variance):
        super().__init__()
        self.variance = variance

    def denoise(self, A, B):
        v = self.variance / (1 + A * self.variance)
        return v * B, v + 0 * B

    def sample(self, shape, generator=None):
        return self.variance**0.5 * torch.randn(shape, generator=generator, **DOUBLE)


def perceptron():
    return ta.GLM(priors.Gaussian(), channels.Sign())


def sparse():
    return ta.GLM(priors.GaussBernoulli(0.3), channels.Linear(0.05))


def committee():
    return ta.GLM(priors.Gaussian(), channels.Committee(2))


def spiked():
    return ta.SpikedMatrix(priors.Rademacher())


def glass():
    return ta.SherringtonKirkpatrick(1.2, 0.4)


GLMS = {
    "perceptron": perceptron,
    "sparse": sparse,
    "committee": committee,
    "binary": lambda: ta.GLM(priors.Rademacher(), channels.Sign(0.1, 0.02)),
    "door": lambda: ta.GLM(priors.Discrete([-1, 0, 2], [0.3, 0.6, 0.1]), channels.Door(flip=0.05)),
    "relu": lambda: ta.GLM(priors.Laplace(0.7), channels.ReLU(0.05)),
    "logistic": lambda: ta.GLM(
        priors.GaussianMixture([-1, 0.5], [0.2, 0.05], [0.4, 0.6]), channels.Logistic(3.0)
    ),
    "phase": lambda: ta.GLM(priors.ComplexGaussian(), channels.Abs(0.01)),
    "complex": lambda: ta.GLM(priors.ComplexGaussBernoulli(0.3), channels.Linear(0.1)),
    "code": lambda: ta.GLM(priors.Sections(4), channels.Linear(0.05)),
    "parity": lambda: ta.GLM(priors.Rademacher(), channels.Parity(2)),
    "soft": lambda: ta.GLM(priors.Gaussian(), channels.SoftCommittee(2, "tanh", 0.1, [1, -0.5])),
    "custom": lambda: ta.GLM(priors.Gaussian(), channels.Custom(probit)),
    "custom units": lambda: ta.GLM(priors.Gaussian(), channels.Custom(either_unit, kinks=[0], k=2)),
    "trainable": lambda: ta.GLM(
        priors.Gaussian(), channels.Linear(nn.Parameter(torch.tensor(0.1)))
    ),
    "user": lambda: ta.GLM(Scaled(2.0), channels.Linear(0.1)),
}
SPIKED = {
    "matrix": spiked,
    "entrywise": lambda: ta.SpikedMatrix(priors.Rademacher(), channel=channels.Logistic()),
    "wishart": lambda: ta.SpikedWishart(priors.Gaussian(), priors.Rademacher(), 1.5, rank=2),
    "tensor": lambda: ta.SpikedTensor(priors.Gaussian(0.5)),
    "sparse pca": lambda: ta.SparsePCA(0.5),
    "submatrix": lambda: ta.PlantedSubmatrix(0.3),
    "blocks": lambda: ta.BlockModel(3),
    "clusters": lambda: ta.MixtureClustering(2),
}


def instance(model):
    if isinstance(model, ta.SherringtonKirkpatrick):
        return None, model.sample(24, 0, **DOUBLE)
    return model.sample(24, 3.0 if isinstance(model, ta.GLM) else 0.3, 0, **DOUBLE)


def model_of(layer):
    return getattr(layer, "layer", layer).model


def solved(layer, data=None):
    data = instance(model_of(layer))[1] if data is None else data
    return ta.solve(layer, data, max_steps=3, tol=0)


def run(layer):
    result = solved(layer)
    return [result.mean, result.variance]


def drawn(model):
    teacher, data = instance(model)
    return [teacher, data.y if isinstance(model, ta.GLM) else data.Y.flatten()[:50]]


def use_model(model):
    teacher, data = instance(model)
    result = solved((ta.GAMP if isinstance(model, ta.GLM) else ta.LowRankAMP)(model), data)
    errors = ta.metrics.evaluate(model, result, teacher, test_samples=200)
    return [*drawn(model), result.mean, errors]


def use_result(result):
    teacher, data = instance(result.model)
    labels = result.predict(data.F) if isinstance(result.model, ta.GLM) else None
    errors = ta.metrics.evaluate(result.model, result, teacher, test_samples=200)
    return [result.mean, result.variance, result.steps, result.status, labels, errors]


def midway(layer):
    data = instance(model_of(layer))[1]
    return layer, layer(layer.init(data), data), data


def go_on(stored):
    layer, state, data = stored
    return layer(layer(state, data), data).mean


def trained_student(model, **options):
    student = ta.Student(model, 24, **options).double()
    student.fit(instance(model)[1], epochs=2)
    return student


def use_student(student):
    teacher, data = instance(student.model)
    errors = ta.metrics.evaluate(student.model, student, teacher, test_samples=200)
    before = [student(data.F), student.loss(data), student.estimate.clone(), errors]
    return [*before, student.fit(data, epochs=1).loss]


def denoiser():
    return nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1))


def moved(module):
    """With every parameter off its start, and some on each side of it."""
    source = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in module.double().named_parameters():
            if "denoiser" in name:
                parameter.fill_(0.7)
            parameter += 0.05 * torch.randn(parameter.shape, generator=source, **DOUBLE)
    return module


def use_net(net):
    data = instance(net.layer.model)[1]
    learned = [v for layer in net.learned() for v in layer.values() if torch.is_tensor(v)]
    return [net(data), net.result(data).predict(data.F), learned]


def table():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 3)) * [1, 10, 0.1]
    return X, X @ [2, 0, 5] + 0.3 * rng.normal(size=40)


def first_rows():
    return torch.arange(16) < 10


def matrix():
    return sparse().sample(16, 0.75, 0, **DOUBLE)[1].F


def use_operator(F):
    return F.multiply(torch.linspace(-1, 1, F.shape[-1]))


EVERYTHING = ["damping", "onsager", "variance", "prior", "channel"]
LAYERS = {
    "GAMP": lambda: ta.GAMP(sparse(), damping=0.1),
    "GAMP, remedies": lambda: ta.GAMP(sparse(), centre=True, variances="coordinate"),
    "GAMP, committee": lambda: ta.GAMP(committee(), seed=3),
    "GAMP, a start": lambda: ta.GAMP(sparse(), start=torch.ones(24), start_variance=0.5),
    "VAMP": lambda: ta.VAMP(perceptron()),
    "VAMP, CG": lambda: ta.VAMP(sparse(), solver="cg"),
    "EM": lambda: ta.EM(ta.GAMP(sparse())),
    "LowRankAMP": lambda: ta.LowRankAMP(spiked()),
    "TAP": lambda: ta.TAP(glass()),
}
NETS = {
    "plain": lambda: ta.Unrolled(ta.GAMP(perceptron()), 3),
    "everything": lambda: ta.Unrolled(ta.VAMP(sparse()), 2, learn=EVERYTHING, tied=["channel"]),
    "door": lambda: ta.Unrolled(ta.GAMP(GLMS["door"]()), 2, learn=["prior", "channel"]),
    "mixture": lambda: ta.Unrolled(ta.GAMP(GLMS["logistic"]()), 2, learn=["prior", "channel"]),
    "denoiser": lambda: ta.Unrolled(ta.GAMP(sparse()), 2, denoiser=denoiser()),
    "backward": lambda: ta.Unrolled(
        ta.GAMP(sparse()), 2, learn=["backward"], F=instance(sparse())[1].F
    ),
    "user": lambda: ta.Unrolled(ta.GAMP(GLMS["user"]()), 2, learn=["prior.variance"]),
}
STUDENTS = {
    **{name: (GLMS[name], {}) for name in ("perceptron", "binary", "door", "relu", "parity")},
    "linear": (sparse, {"batch": 2}),
    "wide": (committee, {"k": 4}),
    "soft": (GLMS["soft"], {}),
    "modulus": (lambda: ta.GLM(priors.Gaussian(), channels.Abs()), {}),
}
OPERATORS = {
    "Compact": lambda: operators.Compact(matrix(), 8),
    "Sparse": lambda: operators.Sparse(matrix().relu().to_sparse()),
    "Standardised": lambda: operators.Standardised(matrix()),
    "Fourier": lambda: operators.Fourier(first_rows(), scramble=0),
    "Cosine": lambda: operators.Cosine(first_rows()),
    "Hadamard": lambda: operators.Hadamard(first_rows(), scramble=1),
    "real parts": lambda: (
        ta.GLMData(operators.Fourier(first_rows()), torch.ones(10) + 0j).as_real().F
    ),
}
PREDICTIONS = {
    "thresholds": lambda: theory.thresholds(ta.GLM(priors.Rademacher(), channels.Sign())),
    "bayes": lambda: theory.bayes_optimal(sparse(), [0.5, 1.0]),
    "spiked": lambda: theory.amp_limit(spiked(), noise=[0.5, 2.0]),
    "wishart": lambda: theory.thresholds(ta.MixtureClustering(2)),
    "branches": lambda: theory.fixed_points(GLMS["binary"](), 2.0),
    "evolution": lambda: theory.state_evolution(committee(), 3.0, 2),
    "VAMP": lambda: theory.state_evolution(sparse(), 0.5, 3, singular_values=[0.5, 1.0, 1.5]),
    "ridge": lambda: theory.convex_student(sparse(), 2.0),
    "online": lambda: theory.saad_solla(ta.GLM(priors.Gaussian(), channels.SoftCommittee(2)), 5, 1),
    "diagram": lambda: theory.phase_diagram(ta.SparsePCA, [0.02]),
    "detection": lambda: theory.detection(2.0),
    "enumeration": lambda: theory.enumerate_posterior(GLMS["binary"](), 5, 1.0, instances=2),
    "glass": lambda: theory.spin_glass(glass()),
}

# name: (build, use).
STORED = {
    **{f"model, {k}": (build, use_model) for k, build in (GLMS | SPIKED).items()},
    **{f"layer, {k}": (build, run) for k, build in LAYERS.items()},
    **{f"state, {k}": (lambda b=build: midway(b()), go_on) for k, build in LAYERS.items()},
    **{f"net, {k}": (lambda b=build: moved(b()), use_net) for k, build in NETS.items()},
    **{
        f"student, {k}": (lambda m=model, o=options: trained_student(m(), **o), use_student)
        for k, (model, options) in STUDENTS.items()
    },
    **{
        f"result, {k}": (lambda k=k: solved(LAYERS[k]()), use_result)
        for k in ("GAMP", "GAMP, committee", "VAMP", "EM", "LowRankAMP")
    },
    **{f"operator, {k}": (build, use_operator) for k, build in OPERATORS.items()},
    **{f"theory, {k}": (build, lambda found: found) for k, build in PREDICTIONS.items()},
    "large committee": (theory.LargeCommittee, theory.thresholds),
    "training": (
        lambda: ta.Student(perceptron(), 24).double().fit(instance(perceptron())[1], epochs=1),
        lambda training: [training.loss, training.status, training.module.weight],
    ),
    "evaluation": (lambda: use_model(perceptron())[-1], lambda found: found),
}
# scikit-learn's estimators, which the default `torch.load` does not open.
FITTED = {
    "regressor": (
        lambda: AMPRegressor().fit(*table()),
        lambda fitted: [fitted.predict(table()[0], return_std=True), fitted.coef_std_],
    ),
    "classifier": (
        lambda: AMPClassifier().fit(table()[0], np.where(table()[1] > 0, "up", "down")),
        lambda fitted: [fitted.predict_proba(table()[0]), fitted.predict(table()[0])],
    ),
}
# name: (a new module, the same after training, use).
CHECKPOINTS = {
    **{
        f"net, {k}": (lambda b=build: b().double(), lambda b=build: moved(b()), use_net)
        for k, build in NETS.items()
    },
    "student": (
        lambda: ta.Student(committee(), 24, seed=5).double(),
        lambda: trained_student(committee()),
        use_student,
    ),
    "layer": (
        lambda: ta.GAMP(GLMS["trainable"]()).double(),
        lambda: moved(ta.GAMP(GLMS["trainable"]())),
        run,
    ),
}
# folder: (the function of `train`, the model, its options).
SWEEPS = {
    "curve": ("curve", perceptron, CURVE),
    "spiked-curve": ("curve", SPIKED["entrywise"], SPIKED_CURVE),
    "compare": ("compare", sparse, COMPARE),
}
# file: the arguments of `torchamp fit`.
FITS = {"size": "--target size --ignore side", "side": "--target side --ignore size"}
# What the default `torch.load` must be allowed, besides what torchamp allows it.
USERS_OWN = [Scaled, probit, either_unit, nn.Sequential, nn.Linear, nn.Tanh]


def plain(value):
    """As JSON can hold it."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if isinstance(value, torch.Tensor):
        value = value.detach().numpy()
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, complex):
        return [plain(value.real), plain(value.imag)]
    if isinstance(value, float):
        return float(f"{value:.9g}")
    return value.name if isinstance(value, enum.Enum) else value
