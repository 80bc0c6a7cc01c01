"""Writes docs/api.md from the docstrings. Run it as `python -m docs.make_api`."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import monofast

PAGE = Path(__file__).with_name("api.md")
NAMES = [
    *("MonotoneConstraint", "PrimalDual", "SwitchMLP", "SwitchLinear", "switch_linear"),
    *("audit", "AuditReport", "Counterexample"),
    *("FusedMLP", "input_partials", "monotone_hinge", "which_path", "ExecutionPath"),
    *("ops.fused_mlp", "ops.input_partials", "ops.monotone_hinge"),
]
METHODS = {
    "MonotoneConstraint": ("forward", "reset_parameters"),
    "PrimalDual": ("step", "zero_grad", "state_dict", "load_state_dict"),
    "AuditReport": ("plot",),
}
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)


def find(name: str) -> Any:
    found = monofast
    for part in name.split("."):
        found = getattr(found, part)
    return found


def signature(name: str) -> str:
    """Returns how `name` is called, without the type annotations."""
    own = inspect.signature(find(name))
    parameters = [
        p.replace(annotation=p.empty) for p in own.parameters.values() if p.name != "self"
    ]
    call = f"{name}{own.replace(parameters=parameters, return_annotation=own.empty)}"
    return textwrap.fill(call, 100, subsequent_indent="    ")


def section(title: str, text: str) -> str:
    text = textwrap.dedent(text).strip()
    if title == "Example":
        return f"```pycon\n{text}\n```"
    if title == "Returns":
        return f"**Returns:** {text}"
    items = re.sub(r"^(\S+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return f"**{title}:**\n\n" + items.replace("\n    ", "\n  ")


def entry(name: str, level: int) -> str:
    summary, *rest = _SECTION.split(inspect.getdoc(find(name)) or "")
    parts = [f"{'#' * level} `{name}`"]
    if "Attributes" not in rest or "Args" in rest:  # users do not construct a result themselves
        parts.append(f"```text\n{signature(name)}\n```")
    parts += [summary.strip(), *map(section, rest[::2], rest[1::2])]
    parts += [entry(f"{name}.{method}", level + 1) for method in METHODS.get(name, ())]
    return "\n\n".join(parts)


def page() -> str:
    notice = "<!-- `python -m docs.make_api` writes this page from the docstrings. -->"
    entries = [entry(name, 2) for name in NAMES]
    return "\n\n".join(["# API", notice, inspect.getdoc(monofast) or "", *entries]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
