"""ONNX's text format, for the parts of a graph that tracing cannot express or makes slow.

In a template, `{1, 2}` stands for a constant int64 vector, and `#` for a unique prefix of names.
"""

import re
from string import Template
from typing import Any

import onnx


def fill_template(template: str, **values: Any) -> str:
    """Substitute `values`, and `$NAME_minus_one` for each integer among them."""
    values |= {f"{key}_minus_one": n - 1 for key, n in values.items() if isinstance(n, int)}
    return Template(template).safe_substitute(values)


def parse_graph(text: str, prefix: str, signature: str = "nodes () => ()") -> onnx.GraphProto:
    """Parse the nodes in `text`. `prefix` starts the names of constants, and replaces `#`."""
    constants: dict[str, str] = {}
    text = re.sub(
        r"(?<=[ (])\{([-\d, ]+)\}",
        lambda match: constants.setdefault(match[1], f"#int64_vector_{len(constants)}"),
        text,
    )
    lines = [f"{name} = Constant<value_ints=[{values}]>()" for values, name in constants.items()]
    source = "\n".join([signature, "{", *lines, text, "}"])
    return onnx.parser.parse_graph(source.replace("#", prefix))


def parse_nodes(text: str, prefix: str, names: dict[str, str]) -> list[onnx.NodeProto]:
    """Parse the nodes in `text`, and connect them to a graph: `names` maps `#name` to a tensor."""
    nodes = list(parse_graph(text, "local_").node)
    for tensors in (tensors for node in nodes for tensors in (node.input, node.output)):
        for index, name in enumerate(tensors):
            local_name = re.sub("^local_", "#", name)
            tensors[index] = names.get(local_name) or local_name.replace("#", prefix)
    return nodes
