"""Pickling a built-in object as `torchamp.restore(kind, version, fields)`.

The record names no private module, so code can move. It serves only the exact classes in the table
of kinds: a user's subclass is pickled under its own name, as usual.
"""

import copyreg
import enum
import sys
from typing import Any

from torchamp._storage.kinds import HOMES, UPGRADES, Fields, class_of

_ENROLLED: dict[type, str] = {}


def restore(kind: str, version: int, fields: Fields) -> Any:
    """Rebuild a stored object. No constructor runs, so the default `torch.load` may call this."""
    if kind not in HOMES or version > _version_of(kind):
        raise ValueError(
            f"This file holds version {version} of {kind}, which a later torchamp stored. Upgrade "
            "torchamp to open it."
        )
    cls, fields = class_of(kind), _upgraded(kind, version, fields)
    if issubclass(cls, enum.Enum):
        return cls[fields["name"]]
    if issubclass(cls, tuple):
        return cls(**fields)
    thing = cls.__new__(cls)
    if hasattr(thing, "__setstate__") and not isinstance(thing, HasUpgrades):
        thing.__setstate__(fields)
    else:
        vars(thing).update(fields)
    return thing


restore.__module__ = "torchamp"  # the name by which pickles call it


class HasUpgrades:
    """For a class whose fields have changed since version 0. Such a pickle sets them directly."""

    def __setstate__(self, fields: Fields) -> None:
        kind = kind_of(type(self))
        vars(self).update(fields if kind is None else _upgraded(kind, 0, fields))


def kind_of(cls: type) -> str | None:
    """None for a class that is not built in."""
    return _ENROLLED.get(cls)


def enrol() -> None:
    """Give the record to the classes that are imported by now. Each package calls this last."""
    for kind, home in HOMES.items():
        if hasattr(sys.modules.get(home), kind.rpartition(".")[2]):
            _ENROLLED[class_of(kind)] = kind
            copyreg.pickle(class_of(kind), _record)


def _record(thing: Any) -> tuple[Any, tuple[str, int, Fields]]:
    if isinstance(thing, enum.Enum):
        fields: Fields = {"name": thing.name}
    else:
        fields = thing._asdict() if hasattr(thing, "_asdict") else dict(thing.__getstate__() or {})
    kind = _ENROLLED[type(thing)]
    return restore, (kind, _version_of(kind), fields)


def _version_of(kind: str) -> int:
    return max(len(UPGRADES.get(kind, ())), 1)


def _upgraded(kind: str, version: int, fields: Fields) -> Fields:
    for upgrade in UPGRADES.get(kind, [])[version:]:
        fields = upgrade(dict(fields))
    return fields
