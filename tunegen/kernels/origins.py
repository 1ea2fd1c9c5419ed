"""Give a user's rendered template `#line` directives, so that NVRTC's errors name the template's own lines."""

import json
import re
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator
from jinja2.visitor import NodeTransformer

ORIGIN = "\1[^\2]*\2"
"""The pattern of the tag that ends each line of output until `with_line_directives` takes it off."""


class TaggingCodeGenerator(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Any = None) -> None:
        super().visit_Template(_Tagger(str(self.filename)).visit(node), frame)

    def visit_Call(self, node: nodes.Call, frame: Any, forward_caller: bool = False) -> None:
        """Jinja knows the lines of whole tags, but `passes` often has a line for each `kernel(...)`."""
        self.write("(")
        self.newline(node)
        super().visit_Call(node, frame, forward_caller=forward_caller)
        self.write(")")


class _Tagger(NodeTransformer):
    """Ends each line of a template's plain text with its number and file, between two control characters."""

    def __init__(self, filename: str) -> None:
        self.filename = json.dumps(filename, ensure_ascii=False)

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.TemplateData:
        *lines, rest = node.data.split("\n")
        tagged = (f"{text}\1{number} {self.filename}\2\n" for number, text in enumerate(lines, node.lineno))
        return nodes.TemplateData("".join(tagged) + rest, lineno=node.lineno, environment=node.environment)

    def _untouched(self, node: nodes.Node) -> nodes.Node:
        """A template may compute with this text, so it counts as part of the line that prints it."""
        return node

    def visit_Macro(self, node: nodes.Macro) -> nodes.Node:
        """A macro that holds statements is code, with lines of its own."""
        is_code = any(re.search(r"[;{}]$", text.data, re.MULTILINE) for text in node.find_all(nodes.TemplateData))
        return self.generic_visit(node) if is_code else node

    visit_AssignBlock = visit_FilterBlock = visit_CallBlock = _untouched


def with_line_directives(tagged: str) -> str:
    """Take the tags off, and put a directive wherever the compiler's own count of lines would go wrong."""
    tagged = re.sub(f"{ORIGIN}(?!\n)", "", tagged)  # a filter such as `trim` has taken these lines' ends
    *pieces, rest = re.split("\1([0-9]+) ([^\2]*)\2\n", tagged)
    lines: list[str] = []
    assumed = (0, "")  # where the compiler believes that the next line is from
    for text, number, filename in zip(pieces[::3], map(int, pieces[1::3]), pieces[2::3], strict=True):
        for line in text.split("\n"):
            continues = lines and lines[-1].endswith("\\")  # a directive would cut a #define short
            if assumed != (number, filename) and line.strip() and not continues:
                lines.append(f"#line {number} {filename}")
                assumed = (number, filename)
            lines.append(line)
            assumed = (assumed[0] + 1, assumed[1])
    return "\n".join([*lines, rest])
