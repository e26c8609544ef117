"""Renders the operators of one tGraph for Graphviz."""

from mpkc.tools.inspect.description import Step
from mpkc.tools.inspect.text import printable

MAX_LINE_LENGTH = 100


def as_dot(step: Step) -> str:
    lines = ["digraph operators {", '  node [shape=box, style=rounded, fontname="sans-serif"];']
    for number, node in enumerate(step.nodes):
        if node.kind != "empty":
            parts = (node.name, f"{node.kind}, {node.task_count:,} tasks", node.traits)
            label = r"\n".join(_quoted(part) for part in parts if part)
            lines.append(f'  {number} [label="{label}"];')
            lines += [f"  {source} -> {number};" for source in node.inputs]
    return "\n".join([*lines, "}\n"])


def _quoted(text: str) -> str:
    """Graphviz reads HTML's entities in a label too."""
    return printable(text[:MAX_LINE_LENGTH]).replace("\\", "\\\\").replace('"', r"\"").replace("&", "&amp;")
