"""Reading a new table's numbers in the units of the table that was fitted."""

import numpy as np

from train._tables.cell_text import say, shown
from train._tables.codings import Coding
from train._tables.user_table import UserTable

# Distances from the training set's mean, in its standard deviations.
_NEAR, _FAR = 3.0, 10.0


def in_fitted_units(table: UserTable, name: str, values: np.ndarray, coding: Coding) -> np.ndarray:
    """A percent sign may have come or gone, and then 45 could be 45 or 0.45."""
    if np.isnan(values).all() or coding.means is None:
        return values
    first, then, now = int(np.isnan(values).argmin()), coding.symbol, table.symbol(name)
    mean, deviation, cell = coding.means[0], coding.variance**0.5, shown(table.text(name)[first])
    start = f"{table.path}, {table.place(first, name)}: '{cell}'"

    def is_within(reach: float, reading: np.ndarray) -> bool:
        return bool(np.nanmedian(np.abs(reading - mean)) <= reach * deviation)

    if then is not None and then != now and ("%" in (then, now) or (then and now)):
        if not then and np.hypot(mean, deviation) > 1:  # it was fitted on percentages, unmarked
            values = values * 100
        elif not now and not is_within(_NEAR, values):
            values = values / 100
        fitted_with = f"'{then}'" if then else "no sign"
        if (then and now) or not is_within(_FAR, values):
            raise ValueError(
                f"{start} is in another unit than the column that was fitted, whose numbers had "
                f"{fitted_with}. Write them as in that table."
            )
        say(f"{start} is read as {values[first]:.10g}. This column was fitted with {fitted_with}.")
    elif deviation and not is_within(_FAR, values):
        say(
            f"{table.path}: the values of '{shown(name)}' are far from those that were fitted, "
            f"{mean:.4g} +- {deviation:.4g}. Check their unit."
        )
    return values
