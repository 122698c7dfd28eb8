"""The options of `decode` and `satisfy`. Slow imports wait until one runs."""

from pathlib import Path
from typing import Annotated

import typer

Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Of all that is random.")]


def decode(
    file: Annotated[Path, typer.Argument(help="A code, as an alist file.", show_default=False)],
    channel: Annotated[str, typer.Option(help="gaussian, flip or erasure.")] = "gaussian",
    noises: Annotated[
        str | None, typer.Option(help="Variances or probabilities, such as 0.5,0.6,0.7.")
    ] = None,
    ebn0: Annotated[
        str | None, typer.Option(help="In place of --noises: Eb/N0 in dB, such as 1,1.5,2.")
    ] = None,
    rule: Annotated[str, typer.Option(help="sum-product or min-sum.")] = "sum-product",
    schedule: Annotated[
        str, typer.Option(help="parallel (flooding) or sequential (layered).")
    ] = "parallel",
    max_steps: Annotated[int, typer.Option(min=1, max=10**6, help="For each frame.")] = 100,
    failures: Annotated[
        int, typer.Option(min=1, max=10**9, help="Failed frames that end a point.")
    ] = 100,
    max_frames: Annotated[int, typer.Option(min=1, max=10**12, help="At each noise.")] = 10_000,
    seed: Seed = 0,
    out: Annotated[Path | None, typer.Option(help="By default a folder in runs/.")] = None,
) -> None:
    """Measure and draw a code's bit and frame error rates, on random codewords.

    Example: torchamp decode wimax.alist --ebn0 1,1.5,2,2.5
    """
    from train._factor_graphs import decoding

    decoding.decode(
        file,
        channel,
        None if noises is None else decoding.numbers("--noises", noises),
        None if ebn0 is None else decoding.numbers("--ebn0", ebn0),
        out,
        {"rule": rule, "schedule": schedule},
        max_steps=max_steps,
        failures=failures,
        max_frames=max_frames,
        seed=seed,
    )


def satisfy(
    file: Annotated[Path, typer.Argument(help="A DIMACS .cnf or .col file.", show_default=False)],
    colours: Annotated[int | None, typer.Option(min=2, max=10**4, help="For a graph.")] = None,
    max_steps: Annotated[int, typer.Option(min=1, max=10**9, help="Over all attempts.")] = 20_000,
    seed: Seed = 0,
) -> None:
    """Search for a solution of a formula or a colouring. If none is found, exit with 1.

    Example: torchamp satisfy map.col --colours 4
    """
    from train._factor_graphs import answers

    if not answers.print_solution(file, colours, max_steps=max_steps, seed=seed):
        raise typer.Exit(1)
