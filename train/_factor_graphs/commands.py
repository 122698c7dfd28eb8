"""The options of `communities`. Slow imports wait until it runs."""

from pathlib import Path
from typing import Annotated

import typer

from train._factor_graphs.code_commands import Seed
from train._tables.commands import Encoding


def communities(
    file: Annotated[
        Path, typer.Argument(help="Two names of nodes on each line.", show_default=False)
    ],
    groups: Annotated[int, typer.Option(min=2, help="How many to find.")] = 2,
    degree_correction: Annotated[
        bool, typer.Option(help="Let each node have its own degree.")
    ] = True,
    header: Annotated[
        bool | None,
        typer.Option(help="Whether the first row names the columns.", show_default=False),
    ] = None,
    encoding: Encoding = None,
    max_steps: Annotated[int, typer.Option(min=1, help="Of belief propagation.")] = 2000,
    seed: Seed = 0,
) -> None:
    """Print each node's group in a network, and its probability of each group, as CSV.

    Example: torchamp communities friends.csv --groups 3
    """
    from train._factor_graphs import answers, edge_list

    answers.print_communities(
        *edge_list.read_edge_list(file, header, encoding),
        groups,
        degree_corrected=degree_correction,
        max_steps=max_steps,
        seed=seed,
    )
