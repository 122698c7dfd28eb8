"""Named models. Kept free of torch, so that `--help` is quick."""

PRESETS = {
    "perceptron": ("Gaussian", "Sign"),
    "binary-perceptron": ("Rademacher", "Sign"),
    "door": ("Rademacher", "Door"),
    "compressed-sensing": ("GaussBernoulli(density=0.1)", "Linear"),
    "phase-retrieval": ("Gaussian", "Abs"),
    "logistic-regression": ("Gaussian", "Logistic"),
    "cdma": ("Rademacher", "Linear(noise=0.05)"),
}
