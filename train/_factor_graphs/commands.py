"""The options of `communities`. Slow imports wait until it runs."""

import re
from pathlib import Path
from typing import Annotated

import typer

from train._factor_graphs.code_commands import Seed
from train._tables.commands import Encoding


def communities(
    file: Annotated[
        Path,
        typer.Argument(
            help="An edge list, or GML, GraphML, Pajek or Matrix Market.", show_default=False
        ),
    ],
    groups: Annotated[int, typer.Option(min=2, max=10**3, help="How many to find.")] = 2,
    degree_correction: Annotated[
        bool, typer.Option(help="Let each node have its own degree.")
    ] = True,
    weights: Annotated[bool, typer.Option(help="Let weights tell of the groups too.")] = True,
    header: Annotated[
        bool | None,
        typer.Option(
            help="Whether the first row is no edge, but names or counts.", show_default=False
        ),
    ] = None,
    encoding: Encoding = None,
    max_steps: Annotated[int, typer.Option(min=1, max=10**8, help="Of belief propagation.")] = 2000,
    seed: Seed = 0,
    columns: Annotated[
        str | None, typer.Option(help="The two that hold an edge's ends, such as 2,3.")
    ] = None,
    comments: Annotated[
        bool | None,
        typer.Option(help="Whether #word starts a comment, and not an edge.", show_default=False),
    ] = None,
    bipartite: Annotated[
        bool | None,
        typer.Option(help="Whether each column names nodes of its own.", show_default=False),
    ] = None,
) -> None:
    """Print each node's group in a network, and its probability of each group, as CSV.

    Example: torchamp communities friends.csv --groups 3
    """
    from train._factor_graphs import answers, edge_list

    ends = None if columns is None else _ends(columns)
    answers.print_communities(
        *edge_list.read_edge_list(
            file, header, encoding, columns=ends, comments=comments, bipartite=bipartite
        ),
        groups,
        degree_corrected=degree_correction,
        weighted=weights,
        max_steps=max_steps,
        seed=seed,
    )


def _ends(columns: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9]\d{0,5}), ?([1-9]\d{0,5})", columns)
    if not found or found[1] == found[2]:
        raise ValueError(
            f"--columns takes two columns, counted from 1, as in 2,3; got '{columns}'."
        )
    return int(found[1]) - 1, int(found[2]) - 1
