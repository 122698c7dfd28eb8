"""Letting the default `torch.load` open what this package makes.

A record needs only `restore`. The rest is for pickles of version 0, which name their classes.

That loader may call whatever it is allowed to name, with arguments from the file, and its list
serves the whole process. So it gets none of our constructors, some of which write files or call a
user's function, and nothing of NumPy, which can take a file's bytes for pointers.
"""

import abc
import enum
import functools
import inspect
import sys
from typing import Any, Generic

import torch
from torch import Tensor, nn

from torchamp import _moved
from torchamp._glm import architectures
from torchamp._storage.record import restore

# A class of ours is allowed if all its foreign bases are among these.
_PLAIN_BASES = (object, tuple, enum.Enum, abc.ABC, Generic, nn.Module)
# What holds the parameters of an unrolled net, and those of a student's network.
_CONTAINERS = (nn.Module, nn.ModuleList, functools.partial)


def install() -> None:
    """Call this once the package's modules are imported."""
    members = _members()
    classes = {thing for thing in members.values() if _is_plain_class(thing)}
    networks = {thing for thing in members.values() if _is_network(thing)}
    served = {kind: _blank_maker(kind) for kind in classes} | {f: f for f in (*networks, _rebuilt)}
    allowed: list[Any] = [(served[t], name) for name, t in members.items() if t in served]
    # The loader fills in only an instance whose own class is listed. No file can spell this name,
    # since a pickle ends a name at a line break.
    allowed += [(kind, f"{_name(kind)}\n") for kind in classes if not issubclass(kind, enum.Enum)]
    # As pairs, these outlast a user's `with safe_globals(...)` of the same classes.
    allowed += [(kind, _name(kind)) for kind in _CONTAINERS]
    torch.serialization.add_safe_globals([*allowed, (restore, "torchamp.restore")])


def _members() -> dict[str, Any]:
    """Our classes and functions, by each name that a pickle of any release may give them."""
    homes = {name: name for name in list(sys.modules) if _is_ours(name)} | _moved.MODULES
    members = {
        f"{module}.{name}": thing
        for module, home in homes.items()
        if _is_ours(home) and home in sys.modules
        for name, thing in vars(sys.modules[home]).items()
        if (inspect.isclass(thing) or inspect.isfunction(thing)) and _is_ours(thing.__module__)
    }
    return members | {old: members[new] for old, new in _moved.NAMES.items() if new in members}


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "torchamp"


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_plain_class(thing: Any) -> bool:
    """One that only holds values. A class with something to close, such as `Monitor`, does not."""
    return (
        inspect.isclass(thing)
        and all(_is_ours(base.__module__) or base in _PLAIN_BASES for base in thing.__mro__)
        and not (hasattr(thing, "__exit__") or hasattr(thing, "__del__"))
    )


def _is_network(thing: Any) -> bool:
    """The arithmetic from a student's fields to its labels."""
    return (
        inspect.isfunction(thing)
        and thing.__module__ == architectures.__name__
        and thing.__annotations__.get("return") is Tensor
    )


def _blank_maker(kind: Any) -> type:
    """Stands in for a class, and makes its instances as pickle does: without `__init__`."""
    return type(kind.__name__, (), {"__new__": lambda _, *fields: kind.__new__(kind, *fields)})


def _rebuilt(kind: Any, arrays: dict[str, Any]) -> Any:
    """A result with its arrays. Pickles name this function, so it keeps its name and module."""
    record = kind.__new__(kind)
    record.__setstate__({"_arrays": arrays})
    return record
