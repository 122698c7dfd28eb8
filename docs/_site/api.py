"""The API reference: a page for each public module, with the names in its `__all__`."""

import enum
import importlib
import inspect
import re
from pathlib import Path

MODULES = (
    "torchamp",
    "torchamp.priors",
    "torchamp.channels",
    "torchamp.inputs",
    "torchamp.operators",
    "torchamp.metrics",
    "torchamp.samplers",
    "torchamp.graphs",
    "torchamp.estimators",
    "torchamp.checks",
    "theory",
    "train",
)
# Outside code, these would start emphasis, a substitution or a link: *batch, |x| and coef_.
_MARKUP = re.compile(r"(`[^`]*`)|([*|]|(?<=\w)_(?!\w))")


def exports(module: str) -> dict[str, object]:
    found = importlib.import_module(module)
    return {name: getattr(found, name) for name in sorted(found.__all__, key=str.lower)}


def home_of(item: object) -> str:
    """The module on whose page it is described. `torchamp.graphs` repeats some of the others'."""
    homes = [module for module in MODULES if item in exports(module).values()]
    return min(homes, key=lambda module: module == "torchamp.graphs")


def members(cls: type, public: set[type]) -> list[str]:
    """What a class adds to its public bases, with all that it inherits from private ones."""
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    bases = [base for base in cls.__mro__[1:] if base in public]
    names: dict[str, None] = {}
    for owner in cls.__mro__:
        is_ours = owner.__module__.split(".")[0] in MODULES
        if not is_ours or any(issubclass(base, owner) for base in bases):
            continue
        for name, member in vars(owner).items():
            is_method = inspect.isfunction(member) or isinstance(member, classmethod)
            if name.startswith("_") or not (is_method or isinstance(member, property)):
                continue
            if member.__doc__ or (is_method and not any(hasattr(base, name) for base in bases)):
                names[name] = None
    return list(names)


def page(module: str, public: set[type]) -> str:
    lines = [module, "=" * len(module), "", f".. automodule:: {module}", ""]
    for name, item in exports(module).items():
        if module != (home := home_of(item)):
            lines += [f"``{name}`` is :class:`{home}.{name}`.", ""]
        elif inspect.isclass(item):
            lines.append(f".. autoclass:: {name}")
            if base := next((base for base in item.__mro__[1:] if base in public), None):
                note = f"   A subclass of :class:`~{home_of(base)}.{base.__name__}`."
            if listed := members(item, public):
                lines += [f"   :members: {', '.join(listed)}", "   :undoc-members:"]
            lines += ["", note, ""] if base else [""]
        elif inspect.isfunction(item):
            lines += [f".. autofunction:: {name}", ""]
    return "\n".join(lines)


def write(folder: Path) -> None:
    folder.mkdir()
    public = {item for name in MODULES for item in exports(name).values() if inspect.isclass(item)}
    index = ["# API", ""]
    for module in MODULES:
        (folder / f"{module}.rst").write_text(page(module, public), "utf-8")
        summary = inspect.getdoc(importlib.import_module(module)).splitlines()[0]
        items = {name: item for name, item in exports(module).items() if not inspect.ismodule(item)}
        links = ", ".join(f"{{py:obj}}`~{home_of(item)}.{name}`" for name, item in items.items())
        index += [f"## [{module}]({module}.rst)", "", summary, "", links, ""]
    index += ["```{toctree}", ":hidden:", "", *MODULES, "```"]
    (folder / "index.md").write_text("\n".join(index), "utf-8")


def escape(app: object, what: str, name: str, item: object, options: object, lines: list) -> None:
    """Make a docstring's prose safe as reStructuredText. Examples and formulas are left alone."""
    block_indent, in_example = None, False
    for number, line in enumerate(lines):
        indent = len(line) - len(line.lstrip())
        in_example = bool(line) and (in_example or line.lstrip().startswith(">>>"))
        if not line or in_example or (block_indent is not None and indent > block_indent):
            continue
        block_indent = indent if line.endswith("::") else None
        lines[number] = _MARKUP.sub(lambda found: found[1] or f"\\{found[2]}", line)
