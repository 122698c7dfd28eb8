"""Run every benchmark for the CPU, or those named on the command line."""

import argparse
import os
import platform

import torch

from benchmarks import (
    beyond,
    committee,
    compact,
    completion,
    coupling,
    dictionary,
    everyday,
    fourier,
    gpu,
    graph_theory,
    graphs,
    layers,
    learning,
    regression,
    replica,
    scaling,
    second_method,
    spiked,
    step,
)

SUITES = {
    "step": step.run,
    "everyday": everyday.run,
    "choice": everyday.run_choice,
    "shared": everyday.run_shared,
    "lazy": compact.run_lazy,
    "scaling": scaling.run,
    "replica": replica.run,
    "beyond": beyond.run,
    "committee": committee.run,
    "kernels": committee.run_kernels,
    "soft-theory": committee.run_soft_theory,
    "second-method": second_method.run,
    "learning": learning.run,
    "sparse": learning.run_sparse,
    "compact": compact.run,
    "large": compact.run_large,
    "gpu": gpu.run,
    "spiked": spiked.run,
    "regression": regression.run,
    "tables": regression.run_tables,
    "fourier": fourier.run,
    "graphs": graphs.run,
    "graph-theory": graph_theory.run,
    "layers": layers.run,
    "coupling": coupling.run,
    "coupled-perceptron": coupling.run_perceptron,
    "dictionary": dictionary.run,
    "completion": completion.run,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}")
names = parser.parse_args().suites or [name for name in SUITES if name != "gpu"]
if unknown := set(names) - set(SUITES):
    parser.error(f"no such benchmark: {', '.join(unknown)}")
print(
    f"{platform.machine()}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}, "
    f"torch {torch.__version__}"
)
for name in names:
    SUITES[name]()
