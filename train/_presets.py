"""Named models. Kept free of torch, so that `--help` is quick."""

PRESETS = {
    "perceptron": ("Gaussian", "Sign"),
    "binary-perceptron": ("Rademacher", "Sign"),
    "door": ("Rademacher", "Door"),
    "compressed-sensing": ("GaussBernoulli(density=0.1)", "Linear"),
    "phase-retrieval": ("Gaussian", "Abs"),
    "logistic-regression": ("Gaussian", "Logistic"),
    "cdma": ("Rademacher", "Linear(noise=0.05)"),
    "committee": ("Gaussian", "Committee(k=2)"),
    "binary-committee": ("Rademacher", "Committee(k=2)"),
    "soft-committee": ("Gaussian", "SoftCommittee(k=2)"),
    "parity": ("Gaussian", "Parity(k=2)"),
}
# Each has its class, and the prior that it takes by default if it takes one.
SPIKED_PRESETS = {
    "spiked-matrix": ("SpikedMatrix", "Rademacher"),
    "spiked-wishart": ("SpikedWishart", "GaussBernoulli(density=0.1)"),
    "spiked-tensor": ("SpikedTensor", "Gaussian(mean=0.2)"),
    "sparse-pca": ("SparsePCA", None),
    "planted-submatrix": ("PlantedSubmatrix", None),
    "block-model": ("BlockModel", None),
    "clustering": ("MixtureClustering", None),
}
NAMES = ", ".join([*PRESETS, *SPIKED_PRESETS])
