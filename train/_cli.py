"""The `torchamp` command. Slow imports wait until a command runs, so that `--help` is quick."""

import dataclasses
import enum
import math
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from train._presets import PRESETS

app = typer.Typer(
    help="Approximate message passing and replica theory for teacher-student models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Precision(enum.StrEnum):
    float32 = "float32"
    float64 = "float64"


def _model_option(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, rich_help_panel="Model", show_default=False)


Model = Annotated[
    str | None,
    typer.Argument(help=f"One of {', '.join(PRESETS)}; or module:attribute.", show_default=False),
]
Prior = Annotated[str | None, _model_option("Such as laplace or 'Discrete([0, 1], [0.8, 0.2])'.")]
Channel = Annotated[str | None, _model_option("Such as relu or 'Sign(flip=0.05)'.")]
Density = Annotated[float | None, _model_option("Fraction of nonzero weights.")]
Noise = Annotated[float | None, _model_option("Variance of the channel's noise.")]
Flip = Annotated[float | None, _model_option("Probability that a label is flipped.")]
Width = Annotated[float | None, _model_option("Half-width of the door.")]
Units = Annotated[int | None, _model_option("Number of hidden units.")]


@app.command()
def thresholds(
    model: Model = None,
    prior: Prior = None,
    channel: Channel = None,
    density: Density = None,
    noise: Noise = None,
    flip: Flip = None,
    width: Width = None,
    k: Units = None,
) -> None:
    """Print a model's phase transitions. The model may also be large-committee."""
    import theory
    from train._model_spec import build_model
    from train._report import format_thresholds, model_title

    parameters = {"density": density, "noise": noise, "flip": flip, "width": width, "k": k}
    if model == "large-committee":
        large = theory.thresholds(theory.LargeCommittee())
        print(f"The large committee, in alpha / K\n\n{format_thresholds(large)}")
        return
    built = build_model(model, prior, channel, parameters)
    print(f"{model_title(built)}\n\n{format_thresholds(theory.thresholds(built))}")


@app.command()
def curve(
    model: Model = None,
    prior: Prior = None,
    channel: Channel = None,
    density: Density = None,
    noise: Noise = None,
    flip: Flip = None,
    width: Width = None,
    k: Units = None,
    n: Annotated[int | None, typer.Option(min=2, help="Input dimension.")] = None,
    alphas: Annotated[
        str | None, typer.Option(help="Such as 1,1.2,1.6. By default they span the thresholds.")
    ] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="Instances at each alpha.")] = None,
    device: Annotated[str, typer.Option(help="Such as cpu or cuda.")] = "cpu",
    dtype: Annotated[Precision, typer.Option(help="Precision of the runs.")] = Precision.float32,
    damping: Annotated[float | None, typer.Option(help="By default it adapts.")] = None,
    max_steps: Annotated[int | None, typer.Option(min=1, help="For each run.")] = None,
    tol: Annotated[float | None, typer.Option(min=0, help="When a run has converged.")] = None,
    out: Annotated[Path | None, typer.Option(help="By default a folder in runs/.")] = None,
) -> None:
    """Draw a learning curve: the Bayes-optimal error, state evolution and AMP runs.

    By default n is 2000, with 5 seeds. Models with hidden units get smaller and shorter runs.
    """
    chosen = None if alphas is None else _parse_alphas(alphas)

    import torchamp as ta
    from torchamp._glm import as_device
    from train import _curve, _report
    from train._model_spec import build_model
    from train._output import Output
    from train._plots import plot_curve

    parameters = {"density": density, "noise": noise, "flip": flip, "width": width, "k": k}
    built = build_model(model, prior, channel, parameters)
    ta.GAMP(built, damping=damping)  # refuse bad settings before anything is written
    device, title = str(as_device(device)), _report.model_title(built)
    print(f"{title}\n", flush=True)
    transitions = _curve.thresholds_if_any(built)
    given = {"n": n, "seeds": seeds, "max_steps": max_steps, "tol": tol}
    settings = _curve.Settings(
        alphas=chosen or _curve.default_alphas(built),
        device=device,
        dtype=dtype.value,
        damping=damping,
        **_curve.default_effort(built) | {key: v for key, v in given.items() if v is not None},
    )
    if round(settings.alphas[0] * settings.n) == 0:
        raise ValueError(f"alpha = {settings.alphas[0]} gives no samples; raise it or --n.")
    name = re.sub(r"[^\w-]+", "-", model or "curve").strip("-")
    output = Output(out, name, {"model": title, **dataclasses.asdict(settings)})

    if transitions is not None:
        print(f"{_report.format_thresholds(transitions)}\n", flush=True)
    table = _curve.run_curve(built, settings, output.logdir)
    output.save_table(table)
    print(f"\n{_report.format_curve(built, table)}\n")
    output.save_figure(plot_curve(built, table, settings, title))
    print(f"Wrote curve.png, curve.pdf and results.csv in {output.folder}")
    print(f"To see the steps: tensorboard --host 127.0.0.1 --logdir {output.logdir}")


def _parse_alphas(text: str) -> tuple[float, ...]:
    try:
        alphas = {float(part) for part in text.split(",") if part.strip()}
    except ValueError:
        alphas = set()
    if not alphas or not all(0 < alpha < math.inf for alpha in alphas):
        raise ValueError(f"--alphas takes positive numbers, such as 1,1.2,1.6; got '{text}'.")
    return tuple(sorted(alphas))


def main() -> None:
    try:
        app(prog_name="torchamp")
    except (ArithmeticError, NotImplementedError, OSError, TypeError, ValueError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
