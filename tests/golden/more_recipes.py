"""The recipes that need 98a4f8b or later, in the form of `recipes.py`. Only public names appear.

Stored files name this module's classes and functions, so those keep their names and their home.
"""

import dataclasses
import math
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

import theory
import torchamp as ta
from tests.golden import recipes
from tests.golden.recipes import CURVE, DOUBLE, committee, moved, perceptron, sparse, table
from torchamp import channels, graphs, inputs, operators, priors
from torchamp.estimators import AMPClassifier, AMPDictionaryLearning, AMPRegressor, BPCommunities

N = 12
SIZES = {ta.Dictionary: 4, ta.SparseBlockModel: 30}  # where N does not suit
HAMMING = [[1, 1, 0, 1, 1, 0, 0], [1, 0, 1, 1, 0, 1, 0], [0, 1, 1, 1, 0, 0, 1]]


class Clipped(ta.GAMP):
    """A user's subclass of a layer, with an attribute of its own."""

    def __init__(self, model, limit):
        super().__init__(model, damping=0.2)
        self.limit = limit

    def forward(self, state, data):
        new = super().forward(state, data)
        return dataclasses.replace(new, mean=new.mean.clamp(-self.limit, self.limit))


class Shrunk(priors.GaussBernoulli):
    """A user's subclass of a prior."""

    def __init__(self, density, factor):
        super().__init__(density)
        self.factor = factor

    def denoise(self, A, B):
        mean, variance = super().denoise(A, B)
        return self.factor * mean, variance


class Estimate(NamedTuple):
    mean: torch.Tensor


class ISTA(ta.Layer):
    """A user's layer."""

    parameter_ranges = {"step": (0, math.inf), "threshold": (0, math.inf)}

    def __init__(self, step=0.1, threshold=0.01):
        super().__init__()
        self.step, self.threshold = step, threshold

    def init(self, data):
        return Estimate(data.y.new_zeros(data.F.shape[-1]))

    def forward(self, state, data):
        r = state.mean + self.step * (data.y - data.F @ state.mean) @ data.F
        return Estimate(r.sign() * (r.abs() - self.threshold).relu())


def with_inputs(law, channel=None):
    return ta.GLM(priors.Gaussian(), channel or channels.Linear(0.1), law)


def opposite_means():
    return torch.linspace(-1, 2, N, **DOUBLE) * torch.tensor([[1], [-1]])


def covariates():
    identity = torch.eye(N, **DOUBLE)
    return inputs.Covariates(identity, 2 * identity, 0.8 * identity)


def layers_of(*hidden):
    return ta.MultiLayer(priors.Gaussian(), hidden, channels.Linear(0.1))


def dictionary(**options):
    return ta.Dictionary(priors.GaussBernoulli(0.3), channels.Linear(0.01), **options)


def chain(channel):
    design = {"blocks": 3, "width": 1, "forward": 0.5, "seed_alpha": 2.5}
    return ta.CoupledGLM(priors.GaussBernoulli(0.4), channel, **design)


# name: (the model, its control parameter).
MODELS = {
    "sensing": (sparse, 2.0),
    "sign": (perceptron, 2.0),
    "units": (committee, 2.0),
    "mirrors": (lambda: ta.GLM(priors.Gaussian(0.5), channels.Abs(0.01)), 3.0),
    "mirrored units": (lambda: ta.GLM(priors.Gaussian(0.5), channels.Parity(2)), 3.0),
    "search": (lambda: ta.GLM(priors.GaussBernoulli(0.25), channels.Abs(0.01)), 3.0),
    "argmax": (lambda: ta.GLM(priors.Gaussian(), channels.Argmax(3)), 2.0),
    "softmax": (lambda: ta.GLM(priors.Gaussian(), channels.Softmax(3, 2.0)), 2.0),
    "quantiser": (lambda: ta.GLM(priors.Gaussian(), channels.Quantiser(2, 0.8, 0.05)), 2.0),
    "QAM": (lambda: ta.GLM(priors.QAM(16), channels.ComplexQuantiser(2, noise=0.05)), 2.0),
    "QPSK": (lambda: ta.GLM(priors.QPSK(), channels.Linear(0.1)), 2.0),
    "a prior's subclass": (lambda: ta.GLM(Shrunk(0.3, 0.9), channels.Linear(0.05)), 2.0),
    "complex inputs": (lambda: with_inputs(inputs.Complex(), channels.Abs(0.01)), 3.0),
    "spectrum": (lambda: with_inputs(inputs.Gaussian(spectrum=np.linspace(0.2, 2, N))), 2.0),
    "covariance": (lambda: with_inputs(inputs.Gaussian(torch.eye(N, **DOUBLE) + 0.25)), 2.0),
    "power law": (lambda: with_inputs(inputs.PowerLaw(N, 1.0), channels.Sign(0.1)), 2.0),
    "clustered": (lambda: with_inputs(inputs.Clusters(opposite_means())), 2.0),
    "features": (lambda: with_inputs(inputs.RandomFeatures(5, N)), 2.0),
    "covariates": (lambda: with_inputs(covariates()), 2.0),
    "spike": (recipes.spiked, 0.2),
    "skewed spike": (lambda: ta.SpikedMatrix(priors.GaussBernoulli(0.4, mean=0.5)), 0.05),
    "rectangle": (lambda: ta.SpikedWishart(priors.Rademacher(), priors.Gaussian(), 1.5), 0.2),
    "sparse tensor": (lambda: ta.SpikedTensor(priors.Gaussian(0.5), observed=0.5), 0.1),
    "mixture": (lambda: ta.MixtureClustering(3), 0.1),
    "glass": (recipes.glass, None),
    "layers": (lambda: layers_of((channels.ReLU(), 2)), 2.0),
    "deep": (lambda: layers_of((torch.tanh, 1.5), (channels.Sign(0.1), 2)), 2.0),
    "coupled": (lambda: chain(channels.Linear(0.01)), 1.5),
    "dictionary": (lambda: dictionary(aspect=0.5), 2.0),
    "completion": (lambda: dictionary(observed=0.7, atom_prior=priors.Rademacher()), 2.0),
    "erasures": (ta.LDPC, 0.4),
    "flips": (lambda: ta.LDPC(3, 6, "flip"), 0.1),
    "soft bits": (lambda: ta.LDPC(3, 6, "gaussian"), 0.8),
    "communities": (lambda: ta.SparseBlockModel(3, 2.0), 0.1),
    "colouring": (ta.PlantedColouring, 1.5),
    "SAT": (ta.PlantedSAT, 3.0),
    "XORSAT": (ta.PlantedXORSAT, 0.75),
}
FOR_STUDENTS = ("features", "covariates")  # AMP has no prior for them


def model_named(name):
    return MODELS[name][0]()


def instance(name, model=None, **options):
    model, control = model or model_named(name), MODELS[name][1]
    if control is None:
        return None, model.sample(N, 0, **DOUBLE, **options)
    n = SIZES.get(type(model), N)
    return model.sample(n, control, 0, **DOUBLE, **options)


def drawn(name, model=None):
    """The teacher, and what is seen of it. A graph shows itself in the factors that it violates."""
    teacher, data = instance(name, model)
    if isinstance(data, ta.FactorGraph):
        guesses = torch.rand(8, len(teacher), generator=torch.Generator().manual_seed(0)) < 0.5
        return [teacher, data.fields.exp(), [data.violations(guess.long()) for guess in guesses]]
    return [teacher, data.y if hasattr(data, "y") else data.Y.nan_to_num().flatten()[:40]]


def stepped(layer, data, state=None):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Decoding failed")
        return ta.solve(layer, data, max_steps=3, tol=0, state=state)


def use_model(name, model):
    if name in FOR_STUDENTS:
        return [drawn(name, model)]
    return [drawn(name, model), stepped(model.default_layer(model), instance(name, model)[1]).mean]


def garden():
    wet = torch.tensor([[0.05, 0.9], [0.8, 0.99]], **DOUBLE)
    tables = [([0], [0.8, 0.2]), ([0, 1, 2], torch.stack([1 - wet, wet], -1)), ([2], [0.1, 0.9])]
    return ta.FactorGraph.from_tables(tables).to(torch.float64)


def mixed_graph():
    factors = [
        graphs.Parity([[0, 1, 2], [2, 3, 4]], odd=True),
        graphs.Clause([[0, 3, 5]], negated=[[True, False, False]], tilt=0.7),
        graphs.Table([[1, 5], [4, 5]], torch.tensor([[2.0, 1.0], [0.5, 3.0]], **DOUBLE)),
    ]
    return ta.FactorGraph(torch.linspace(-1, 1, 12, **DOUBLE).view(6, 2).sin(), factors)


def hamming():
    return ta.LDPC.from_matrix(HAMMING, channel="flip")


def on(name, layer=None, **options):
    """A function that gives a layer for the named model, and data."""

    def build():
        model = model_named(name)
        return (layer or model.default_layer)(model), instance(name, **options)[1]

    return build


def given(layer, **options):
    return lambda model: layer(model, **options)


def learning(layer, **options):
    return lambda model: ta.EM(layer(model), **options)


def raw_table():
    Y = instance("rectangle")[1].Y
    raw = ta.SpikedData((Y + 10) * torch.logspace(-1, 1, Y.shape[-1], **DOUBLE))
    return ta.EM(ta.LowRankAMP(model_named("rectangle"))), raw


def without_noise():
    return ta.EM(ta.LowRankAMP(ta.SparsePCA(0.5))), ta.SpikedData(instance("spike")[1].Y)


def penalised():
    return ta.GAMP(ta.GLM(priors.L1(1.0), channels.Linear(0.1))), instance("sensing")[1]


def through(layer, operator):
    F = recipes.OPERATORS[operator]()
    x = torch.linspace(-1, 2, F.shape[-1], **DOUBLE).relu()
    return layer(sparse()), ta.GLMData(F, F.multiply(x))


RUNS = {
    **{
        name: on(name)
        for name in (
            *("mirrors", "mirrored units", "search", "argmax", "QAM", "a prior's subclass"),
            *("power law", "clustered", "skewed spike", "rectangle", "sparse tensor"),
            *("mixture", "layers", "deep", "coupled", "dictionary", "completion", "erasures"),
            *("communities", "colouring", "SAT", "XORSAT"),
        )
    },
    "adaptive damping": on("sign"),
    "centred": on("sensing", given(ta.GAMP, centre=True)),
    "centred mirrors": on("mirrors", given(ta.GAMP, centre=True)),
    "by coordinate": on("sign", given(ta.GAMP, variances="coordinate")),
    "penalty": penalised,
    "8 bits": on("sign", bits=8),
    "standardised": lambda: through(ta.GAMP, "Standardised"),
    "VAMP, cosines": lambda: through(ta.VAMP, "Cosine"),
    "VAMP, mirrors": on("mirrors", ta.VAMP),
    "VAMP, search": on("search", ta.VAMP),
    "VAMP, units": on("units", ta.VAMP),
    "VAMP, classes": on("softmax", ta.VAMP),
    "VAMP, complex": on("QPSK", ta.VAMP),
    "EM, GAMP": on("sensing", learning(ta.GAMP)),
    "EM, VAMP": on("sensing", learning(ta.VAMP)),
    "EM, classes": on("softmax", learning(ta.GAMP, learn=["channel.gain"])),
    "EM, spike": without_noise,
    "EM, raw table": raw_table,
    "TAP, damped": on("glass", given(ta.TAP, damping=0.2)),
    "BiGAMP, cooling": on("dictionary", given(ta.BiGAMP, damping=0.5, cooling=2, seed=3)),
    "min-sum": on("soft bits", given(ta.BP, rule="min-sum", scale=0.8, offset=0.1)),
    "sequential": on("flips", given(ta.BP, schedule="sequential", damping=0.1)),
    "tables": lambda: (ta.BP(), garden()),
    "own factors": lambda: (ta.BP(damping=0.3), mixed_graph()),
    "a layer's subclass": on("sensing", given(Clipped, limit=0.5)),
    "a user's layer": on("sensing", lambda model: ISTA()),
    **{
        f"batch, {name}": on(name, batch=2)
        for name in ("sensing", "spike", "layers", "coupled", "dictionary", "erasures")
    },
    "batch, VAMP": on("sign", ta.VAMP, batch=2, shared_matrix=True),
    "batch, EM": on("sensing", learning(ta.GAMP), batch=2),
    **{
        f"lazy, {name}": on(name, lazy=True)
        for name in ("sign", "spike", "glass", "layers", "coupled")
    },
}


def paused(build):
    """A layer, its data, its result after three steps, and its state after two by hand."""
    layer, data = build()
    return layer, data, stepped(layer, data), layer(layer(layer.init(data), data), data)


def resume(stored):
    layer, data, result, state = stored
    return {
        "result": [result.mean, result.mean_variance, result.steps, result.status],
        "resumed": stepped(layer, data, result.state).mean,
        "by hand": layer(layer(state, data), data).mean,
        "afresh": stepped(layer, data).mean,
    }


def converged(name):
    layer, data = on(name)()
    return ta.solve(layer, data, tol=1e-4), data


def use_converged(stored):
    result, data = stored
    labels = result.predict(data.F) if hasattr(data, "F") else None
    return [result.mean, result.steps, result.status, result.free_entropy(data), labels]


# name: (the model whose data it takes, the net).
NETS = {
    "classes": ("softmax", lambda m: ta.Unrolled(ta.GAMP(m), 2)),
    "mirrors": ("mirrors", lambda m: ta.Unrolled(ta.GAMP(m), 3, learn=recipes.EVERYTHING)),
    "VAMP, units": ("units", lambda m: ta.Unrolled(ta.VAMP(m), 2)),
    "spike": ("spike", lambda m: ta.Unrolled(ta.LowRankAMP(m), 3)),
    "glass": ("glass", lambda m: ta.Unrolled(ta.TAP(m), 3)),
    "layers": ("layers", lambda m: ta.Unrolled(ta.MultiLayerAMP(m), 3)),
    "coupled": ("coupled", lambda m: ta.Unrolled(ta.CoupledAMP(m), 3)),
    "dictionary": ("dictionary", lambda m: ta.Unrolled(ta.BiGAMP(m), 3)),
    "min-sum": ("soft bits", lambda m: ta.Unrolled(ta.BP(m, rule="min-sum"), 3)),
    "communities": ("communities", lambda m: ta.Unrolled(ta.BP(m), 3)),
    "a layer's subclass": ("sensing", lambda m: ta.Unrolled(Clipped(m, 0.5), 3)),
    "a user's layer": ("sensing", lambda m: ta.Unrolled(ISTA(), 3)),
}


def net_named(name):
    model, build = NETS[name]
    return build(model_named(model)).double()


def use_net(name, net):
    learned = [v for layer in net.learned() for v in layer.values() if torch.is_tensor(v)]
    return [net(instance(NETS[name][0])[1]), learned]


def student(name, epochs=2):
    learner = ta.Student(model_named(name), N).double()
    if epochs:
        learner.fit(instance(name)[1], epochs=epochs)
    return learner


def use_student(name, learner):
    data = instance(name)[1]
    return [learner(data.F), learner.loss(data), learner.estimate]


def ensemble(sampler, model, **options):
    data = model.sample(N, 2.0, 0, **DOUBLE)[1]
    return sampler(model, data, samples=3, **options), data.F


def use_ensemble(stored):
    members, F = stored
    return [members.mean, members.variance, members.gain, members.predict(F)]


def network():
    """Two cliques of eight, and a few edges between them."""
    adjacency = np.kron(np.eye(2), np.ones((8, 8))) - np.eye(16)
    adjacency[[0, 3, 8, 12], [8, 12, 0, 3]] = 1
    return adjacency


def attributes(*names):
    return lambda thing: {name: getattr(thing, name) for name in names}


def blocks():
    F = recipes.matrix()
    return operators.Blocks(F.shape, {(0, 0): F[:6, :10], (6, 5): F[6:, 5:]})


def flipped(x):
    return x.flip(-1)


OPERATORS = {
    "Blocks": blocks,
    "Custom": lambda: operators.Custom(flipped, flipped, (4, 4), dtype=torch.float32),
    "16 bits": lambda: operators.Compact(recipes.matrix(), 16),
    "centred": lambda: operators.Standardised(recipes.matrix(), rescale=False),
}
PREDICTIONS = {
    "layers": lambda: theory.amp_limit(layers_of((channels.Linear(0.1), 2)), 1.0),
    "coupled": lambda: theory.state_evolution(model_named("coupled"), 1.5, 2),
    "code": lambda: theory.thresholds(ta.LDPC()),
    "mismatch": lambda: theory.state_evolution(
        sparse(), 1.0, 2, student=ta.GLM(priors.Gaussian(), channels.Linear(0.1))
    ),
    "descent": lambda: theory.gradient_descent(sparse(), 2.0, 0.1, [1, 5]),
    "real data": lambda: theory.ridge_curve(*table(), samples=[10, 20], weight_decay=1.0),
}


def wide_table():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(24, 30))
    return X, X[:, :2] @ [3, -2] + 0.1 * rng.normal(size=24)


def sample_weights():
    return np.arange(40) % 3 + 0.5


def thirds(y):
    return np.array(["low", "middle", "high"])[np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))]


def frame():
    return pd.DataFrame(table()[0], columns=["a", "b", "c"])


def mixtures(count=2, samples=200):
    rng = np.random.default_rng(0)
    sources = rng.normal(size=(samples, count)) * (rng.random((samples, count)) < 0.2)
    mixing = [[1.0, 0.0], [0.6, 0.8], [-0.6, 0.8]][:count]
    return sources @ mixing + 0.01 * rng.normal(size=(samples, 2))


OF_A_FIT = ("coef_", "coef_std_", "intercept_", "inclusion_", "density_", "method_", "n_iter_")


def use_regressor(X, fitted):
    return [attributes(*OF_A_FIT, "noise_")(fitted), fitted.predict(X[:5], return_std=True)]


def use_classifier(X, fitted):
    labels = [fitted.predict_proba(X[:5]), fitted.predict(X[:5])]
    return [attributes(*OF_A_FIT, "classes_")(fitted), *labels]


def use_dictionary(fitted):
    found = attributes("components_", "density_", "noise_", "converged_", "confirmed_", "n_starts_")
    codes = fitted.transform(mixtures()[:10])
    return [found(fitted), codes, fitted.inverse_transform(codes), fitted.get_feature_names_out()]


def failed_dictionary():
    """Gaussian samples have no sparse codes."""
    X = np.random.default_rng(0).normal(size=(60, 2))
    with warnings.catch_warnings(action="ignore"):
        return AMPDictionaryLearning(max_starts=2, random_state=0).fit(X)


# name: (build, use).
STORED = {
    **{f"model, {k}": (partial(model_named, k), partial(use_model, k)) for k in MODELS},
    **{f"run, {k}": (partial(paused, build), resume) for k, build in RUNS.items()},
    **{f"converged, {k}": (partial(converged, k), use_converged) for k in ("sensing", "spike")},
    **{f"net, {k}": (lambda k=k: moved(net_named(k)), partial(use_net, k)) for k in NETS},
    **{
        f"student, {k}": (partial(student, k), partial(use_student, k))
        for k in ("argmax", "quantiser", *FOR_STUDENTS)
    },
    **{f"operator, {k}": (build, recipes.use_operator) for k, build in OPERATORS.items()},
    **{f"theory, {k}": (build, lambda found: found) for k, build in PREDICTIONS.items()},
    "code, from a matrix": (hamming, lambda code: [code.rate, code.encode([1, 0, 1, 1])]),
    "training of a net": (
        lambda: net_named("mirrors").fit(model_named("mirrors"), N, 3.0, steps=1, batch=2),
        lambda training: [training.loss, training.status, use_net("mirrors", training.module)],
    ),
    "langevin": (lambda: ensemble(ta.samplers.langevin, sparse(), steps=20), use_ensemble),
    "annealing": (
        lambda: ensemble(ta.samplers.anneal, recipes.GLMS["binary"](), sweeps=10),
        use_ensemble,
    ),
    "communities": (
        lambda: graphs.find_communities(network(), 2),
        attributes(
            "marginals", "shares", "affinities", "evidence", "steps", "has_converged", "notes"
        ),
    ),
    "communities, unfinished": (
        lambda: graphs.find_communities(network(), 2, max_steps=1),
        attributes("marginals", "steps", "has_converged", "notes"),
    ),
    "assignment": (
        lambda: graphs.satisfy(instance("SAT")[1]),
        attributes("assignment", "violations", "steps", "is_solution"),
    ),
    "error rates": (
        lambda: graphs.error_rates(hamming(), [0.1], max_frames=20),
        attributes(
            "noise", "frames", "bit_errors", "frame_errors", "bit_interval", "frame_interval"
        ),
    ),
}
FITTED = {
    "regressor, wide": (
        lambda: AMPRegressor("sparse").fit(*wide_table()),
        partial(use_regressor, wide_table()[0]),
    ),
    "regressor, weighted frame": (
        lambda: AMPRegressor("gaussian").fit(frame(), table()[1], sample_weights()),
        partial(use_regressor, frame()),
    ),
    "classifier, weighted": (
        lambda: AMPClassifier().fit(table()[0], table()[1] > 0, sample_weights()),
        partial(use_classifier, table()[0]),
    ),
    "classifier, classes": (
        lambda: AMPClassifier().fit(table()[0], thirds(table()[1])),
        partial(use_classifier, table()[0]),
    ),
    "classifier, weighted classes": (
        lambda: AMPClassifier("sparse").fit(table()[0], thirds(table()[1]), sample_weights()),
        partial(use_classifier, table()[0]),
    ),
    "dictionary": (lambda: AMPDictionaryLearning(random_state=0).fit(mixtures()), use_dictionary),
    "dictionary, more sources": (
        lambda: AMPDictionaryLearning(3, random_state=0).fit(mixtures(3, 600)),
        use_dictionary,
    ),
    "dictionary, not found": (failed_dictionary, use_dictionary),
    "BPCommunities": (
        lambda: BPCommunities().fit(network()),
        attributes("labels_", "marginals_", "shares_", "affinities_", "evidence_", "n_iter_"),
    ),
}
# name: (a new module, the same after training, use).
CHECKPOINTS = {
    **{
        f"net, {k}": (partial(net_named, k), lambda k=k: moved(net_named(k)), partial(use_net, k))
        for k in NETS
    },
    "student, argmax": (
        partial(student, "argmax", epochs=0),
        partial(student, "argmax"),
        partial(use_student, "argmax"),
    ),
}
TWO_RUNS = {"n": 24, "seeds": 1, "dtype": "float64"}
# folder: (the function of `train`, the model, its options).
SWEEPS = {
    "layers-curve": ("curve", lambda: layers_of((channels.Linear(0.1), 2)), {**CURVE, **TWO_RUNS}),
    "coupled-curve": ("curve", MODELS["coupled"][0], {**TWO_RUNS, "alphas": [1.5, 2.0]}),
    "dictionary-curve": (
        "curve",
        dictionary,
        {**TWO_RUNS, "n": 4, "alphas": [4.0, 8.0], "max_steps": 10},
    ),
    "code-curve": ("curve", ta.LDPC, {**TWO_RUNS, "noises": [0.2, 0.6]}),
}
# file: the arguments of `torchamp fit`.
FITS = {
    "level": "--target level --ignore size --ignore side --ignore gappy",
    "coded": "--target size --ignore side --ignore a --categorical batch --missing fill",
}


def more_columns(y):
    """For `FITS`: classes, text, codes and a column with gaps."""
    rows = np.arange(len(y))
    return {
        "level": thirds(y),
        "colour": np.array(["red", "green", "blue", "red"])[rows % 4],
        "batch": rows % 3 + 10,
        "gappy": np.where(rows % 7 == 0, np.nan, np.sin(rows)),
    }


USERS_OWN = [*recipes.USERS_OWN, Clipped, Shrunk, Estimate, ISTA, flipped]
