"""Store what a release makes, in a folder named after its commit.

Run it from a copy of this folder inside a checkout of that release:

    python -m tests.golden.record FOLDER
"""

import contextlib
import importlib
import inspect
import io
import json
import pickle
import pkgutil
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import torchamp
import train
from tests.golden import more_recipes, recipes
from train._cli import app

OBJECTS = recipes.STORED | recipes.FITTED | more_recipes.STORED | more_recipes.FITTED
CHECKPOINTS = recipes.CHECKPOINTS | more_recipes.CHECKPOINTS
SWEEPS = recipes.SWEEPS | more_recipes.SWEEPS


def saved(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return file.getvalue()


def opens_by_default(content):
    with torch.serialization.safe_globals(more_recipes.USERS_OWN):
        try:
            torch.load(io.BytesIO(content))
        except pickle.UnpicklingError:
            return False
    return True


def write_archive(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 9)


def write_json(path, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))


def record_objects(folder):
    things = {name: build() for name, (build, _) in OBJECTS.items()}
    files = {name: saved(thing) for name, thing in things.items()}
    write_archive(folder / "torch-save.zip", files)
    write_archive(folder / "pickle.zip", {k: pickle.dumps(thing) for k, thing in things.items()})
    write_lines(folder / "weights-only.txt", [k for k in files if opens_by_default(files[k])])
    outcomes = {name: use(things[name]) for name, (_, use) in OBJECTS.items()}

    trained = {name: build() for name, (_, build, _) in CHECKPOINTS.items()}
    states = {name: saved(module.state_dict()) for name, module in trained.items()}
    write_archive(folder / "state-dicts.zip", states)
    for name, (_, _, use) in CHECKPOINTS.items():
        outcomes[f"checkpoint, {name}"] = use(trained[name])
    write_json(folder / "outcomes.json", recipes.plain(outcomes))


def record_sweeps(folder):
    for name, (function, model, options) in SWEEPS.items():
        whole, half = folder / name, folder / f"{name}-half"
        getattr(train, function)(model(), out=whole, **options)
        # Figures and events are large, name the machine, and are made again from the rest.
        shutil.rmtree(whole / "tensorboard")
        for figure in [*whole.glob("*.png"), *whole.glob("*.pdf")]:
            figure.unlink()
        shutil.copytree(whole, half, ignore=shutil.ignore_patterns("*.csv"))
        for run in sorted(half.glob("finished/*"))[1::2]:
            run.unlink()


def record_fitted_models(folder):
    X, y = recipes.table()
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(
        size=y, side=np.where(y > 0, "up", "down")
    )
    tables = {
        "table.csv": (frame, recipes.FITS),
        "mixed.csv": (frame.assign(**more_recipes.more_columns(y)), more_recipes.FITS),
    }
    folder.mkdir()
    with contextlib.chdir(folder):
        for table, (columns, fits) in tables.items():
            columns.to_csv(table, index=False, float_format="%.6g")
            for name, arguments in fits.items():
                app(f"fit {table} {arguments} --out {name}.npz".split(), standalone_mode=False)
                with open(f"{name}.csv", "w") as file, contextlib.redirect_stdout(file):
                    app(["predict", f"{name}.npz", table], standalone_mode=False)


def picklable_names():
    """What is public, and all that it may hold: torchamp's classes, and a student's functions."""
    packages = ("torchamp", "theory", "train")
    modules = [info.name for info in pkgutil.walk_packages(torchamp.__path__, "torchamp.")]
    public = [name for name in (*packages, *modules) if "._" not in name]
    things = [getattr(m, name) for m in map(importlib.import_module, public) for name in m.__all__]
    for name in modules:
        kind = callable if name.endswith("architectures") else inspect.isclass
        with contextlib.suppress(ModuleNotFoundError):  # Triton's kernels, without Triton
            things += filter(kind, vars(importlib.import_module(name)).values())
    ours = [t for t in things if getattr(t, "__module__", "").partition(".")[0] in packages]
    return sorted({f"{t.__module__}:{t.__qualname__}" for t in ours})


def main(folder):
    folder.mkdir()
    record_objects(folder)
    record_sweeps(folder / "sweeps")
    record_fitted_models(folder / "fitted")
    write_lines(folder / "picklable-names.txt", picklable_names())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
