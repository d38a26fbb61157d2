"""Generate reference.md from the docstrings: ``python docs/build_reference.py``."""

import inspect
from pathlib import Path

import xpcluster as xc

REFERENCE_PATH = Path(__file__).with_name("reference.md")


def format_anchor(name):
    """Return an anchor that distinguishes names such as `kmeans` and `KMeans`."""
    return f"{'class' if name[0].isupper() else 'function'}-{name.lower()}"


def generate_entries(name, obj, heading_prefix="##"):
    """Yield the Markdown entry for `obj` and, for a class, one for each documented public member.

    Only functions and estimators show a signature, because users do not construct result classes.
    """
    signature = ""
    if inspect.isfunction(obj) or hasattr(obj, "get_params"):
        parameters = [
            parameter.replace(annotation=parameter.empty)
            for parameter in inspect.signature(obj).parameters.values()
            if parameter.name != "self"
        ]
        signature = f"{name.rpartition('.')[2]}{inspect.Signature(parameters)}\n\n"
    anchor = f'<a id="{format_anchor(name)}"></a>\n' if heading_prefix == "##" else ""
    yield f"{anchor}\n{heading_prefix} `{name}`\n\n```text\n{signature}{inspect.getdoc(obj)}\n```\n"
    for member_name, member in inspect.getmembers(obj) if inspect.isclass(obj) else ():
        function = member.fget if isinstance(member, property) else member
        is_in_package = inspect.isfunction(function) and function.__module__.startswith("xpcluster")
        if is_in_package and function.__doc__ and not member_name.startswith("_"):
            yield from generate_entries(f"{name}.{member_name}", member, "###")


def build_reference():
    # The second key makes the order deterministic: `kmeans` precedes `KMeans`.
    names = sorted({*xc._exports} - {"plot"}, key=lambda name: (name.lower(), name[0].isupper()))
    objects = {name: getattr(xc, name) for name in names}
    objects |= {f"plot.{name}": getattr(xc.plot, name) for name in xc.plot.__all__}
    header = "# API reference\n\nBuilt from the docstrings by `python docs/build_reference.py`.\n"
    index = ", ".join(f"[`{name}`](#{format_anchor(name)})" for name in objects)
    entries = [entry for name, obj in objects.items() for entry in generate_entries(name, obj)]
    return "\n".join([header, f"{index}\n", *entries])


if __name__ == "__main__":
    REFERENCE_PATH.write_text(build_reference(), encoding="utf-8")
