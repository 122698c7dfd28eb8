"""The options of `decode` and `satisfy`. Slow imports wait until one runs."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Of all that is random.")]


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show each warning without the line of the library that gave it."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"Warning: {message}", file=sys.stderr)
        yield


@_plain_warnings()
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
    scale: Annotated[float, typer.Option(help="Of each message's log ratio, such as 0.75.")] = 1.0,
    offset: Annotated[float, typer.Option(help="Taken off each log ratio, such as 0.5.")] = 0.0,
    punctured: Annotated[
        str,
        typer.Option(help="Bits that are not sent, from 1, such as 1-96,100.", show_default=False),
    ] = "",
    checks_first: Annotated[
        bool | None,
        typer.Option(
            "--checks-first/--bits-first", help="Which the file lists first.", show_default=False
        ),
    ] = None,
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
        {"rule": rule, "schedule": schedule, "scale": scale, "offset": offset},
        channel=channel,
        noises=noises,
        ebn0=ebn0,
        punctured=punctured,
        checks_first=checks_first,
        out=out,
        max_steps=max_steps,
        failures=failures,
        max_frames=max_frames,
        seed=seed,
    )


@_plain_warnings()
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
