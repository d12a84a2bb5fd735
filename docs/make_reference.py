"""Generate `reference.md` from the public API: python3 run.py python docs/make_reference.py.

Griffe supplies the annotations and the parsed NumPy-style docstrings. Default values come from the
imported objects, so that the page shows `'network'` where the source has `Settings.method`.
"""

import inspect
from annotationlib import Format
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import griffe

import mien

REFERENCE_PATH = Path(__file__).with_name("reference.md")
MAX_LINE_LENGTH = 100
MAX_DEFAULT_LENGTH = 60
HEADER = """# Python reference

`docs/make_reference.py` generates this page from the docstrings. In the signatures, `PathLike` is a
string or a path, `Box` is (x, y, width, height) in pixels, and `Progress` is a callback that takes
the completed and the total amount of work."""


def render_reference() -> str:
    """Return the page. An object that several modules export is listed under the first."""
    package = griffe.load(
        "mien",
        docstring_parser="numpy",
        docstring_options={"warnings": False},
        resolve_aliases=True,
    )
    blocks, rendered_values = [HEADER], set()
    for module in (mien, mien.events, mien.appearance, mien.subspace):
        blocks += [f"## `{module.__name__}`", inspect.getdoc(module)]
        for name in sorted(getattr(module, "__all__", vars(module))):
            value = getattr(module, name)
            if callable(value) and not name.startswith("_") and value not in rendered_values:
                rendered_values.add(value)
                node = package.modules_collection[f"{value.__module__}.{value.__qualname__}"]
                blocks += [f"### `{module.__name__}.{name}`", *render_object(node, value)]
    return "\n\n".join(blocks) + "\n"


def render_object(node: griffe.Function | griffe.Class, value: object) -> Iterator[str]:
    """Yield the signature and docstring of `node`, and those of a class's public members."""
    if node.is_function or node.parameters:
        yield f"```\n{format_signature(node, value)}\n```"
    for section in node.docstring.parsed if node.docstring else ():
        yield render_section(section)
    if node.is_function:
        return
    # A detector's overrides are documented once, under `Detector`.
    excluded_names = vars(mien.Detector) if mien.Detector in value.__mro__[1:] else ()
    for name, member in node.all_members.items():
        if name.startswith("_") or name in excluded_names or not member.docstring:
            continue
        if member.is_attribute:
            yield f"#### `{node.name}.{name}: {member.annotation}`\n\n{member.docstring.value}"
        else:
            yield f"#### `{node.name}.{name}`"
            yield from render_object(member, getattr(value, name))


def render_section(section: griffe.DocstringSection) -> str:
    if isinstance(section.value, str):
        return section.value
    title = f"**{section.title or section.kind.value.capitalize()}**"
    if isinstance(section, griffe.DocstringSectionAdmonition):
        return f"{title}\n\n{section.value.description}"
    lines = [title, ""]
    # Griffe repeats the description for each name of an entry such as "start, end".
    for description, items in groupby(section.value, lambda item: item.description):
        names = ", ".join(f"`{getattr(item, 'name', '') or item.annotation}`" for item in items)
        lines.append(f"- {names}: {' '.join(description.split())}".removesuffix(": "))
    return "\n".join(lines)


def format_signature(node: griffe.Function | griffe.Class, value: object) -> str:
    signature = inspect.signature(value, annotation_format=Format.STRING)
    parameters = []
    for name, parameter in signature.parameters.items():
        if parameter.default is not parameter.empty and not is_short_literal(parameter.default):
            parameter = parameter.replace(default=...)
        if name != "self":
            parameters.append(parameter.replace(annotation=str(node.parameters[name].annotation)))
    return_annotation = str(node.returns) if node.is_function else signature.empty
    signature = signature.replace(parameters=parameters, return_annotation=return_annotation)
    max_width = MAX_LINE_LENGTH - len(node.name)
    text = signature.format(max_width=max_width, quote_annotation_strings=False)
    return node.name + text.replace("= Ellipsis", "= ...")


def is_short_literal(value: object) -> bool:
    return len(repr(value)) <= MAX_DEFAULT_LENGTH and "<" not in repr(value)


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8", newline="\n")
