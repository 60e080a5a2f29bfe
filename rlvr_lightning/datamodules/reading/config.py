"""YAML and JSON configs."""

import re
from pathlib import Path
from typing import Any

import yaml

from rlvr_lightning.datamodules.reading.text import MAX_DEPTH, TOO_DEEP, read_text
from rlvr_lightning.errors import UserError, brief, require

MAX_CONFIG_BYTES = 1_000_000
MAX_VALUES = 20_000  # with aliases written out


def read_config(path: str | Path) -> dict[str, Any]:
    """A config's settings, as plain data."""
    text = read_text(path, MAX_CONFIG_BYTES)
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs; YAML may not
    try:
        config = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(filter(None, [error.context, error.problem])).rstrip(".")
        if error.context and error.context_mark and mark and error.context_mark.line != mark.line:
            cause += f" (it starts on line {error.context_mark.line + 1})"
        line = mark.line + 1 if mark else 1
        if re.search("[\t\xa0]", "".join(text.split("\n")[max(0, line - 2) : line])):
            cause += ". Replace the tabs or no-break spaces here with plain spaces"
        raise UserError(f"{path}, line {line}: {cause}.") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{path}, line {line}: {brief(error)}. Remove the character.") from error
    except (ValueError, OverflowError) as error:  # the scanner's own, for an escape beyond Unicode
        raise UserError(f"{path}: {brief(error)}. Check its backslash escapes.") from error
    require(config and isinstance(config, dict), f"{path} holds no settings. Write them as `name: value` lines.")
    return config


def _refuse(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """The safe loader with limits, no repeated keys, and YAML 1.2's numbers."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = self.count = self.deepest = 0
        self.extents: dict[yaml.Node, tuple[int, int]] = {}  # each finished node's values and levels

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        count = self.count
        deepest = self.deepest
        self.depth += 1
        self.deepest = self.depth
        self._check(event.start_mark)
        node = super().compose_node(parent, index)
        assert node is not None
        if isinstance(event, yaml.AliasEvent):
            if node not in self.extents:
                raise _refuse("an alias refers to itself. Write the value out", event.start_mark)
            values, levels = self.extents[node]
            self.count += values
            self.deepest += levels
            self._check(event.start_mark)
        else:
            self.count += 1
            self.extents[node] = self.count - count, self.deepest - self.depth
            if isinstance(node, yaml.MappingNode):
                _check_keys(node)
        self.depth -= 1
        self.deepest = max(deepest, self.deepest)
        return node

    def _check(self, mark: Any) -> None:
        if self.deepest > MAX_DEPTH:
            raise _refuse(TOO_DEEP, mark)
        if self.count > MAX_VALUES:
            raise _refuse(f"the config has over {MAX_VALUES:,} values, counting aliases. Move data to a file", mark)

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        if self.flow_level > MAX_DEPTH:  # the scanner reads far ahead of the composer, in quadratic time
            raise _refuse(TOO_DEEP, self.get_mark())
        super().fetch_flow_collection_start(TokenClass)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError) as error:
            raise _refuse(f"cannot read this value ({brief(error)}). Put it in quotes", node.start_mark) from error


def _decimal(loader: _Loader, node: Any) -> int:
    return int(loader.construct_scalar(node))


def _text(loader: _Loader, node: Any) -> str:
    """JSON escapes a character beyond 16 bits as two halves, which YAML leaves apart."""
    return loader.construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16")


def _check_keys(node: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in lines:
                raise _refuse(f"{key.value!r} is already set on line {lines[key.value]}. Keep one", key.start_mark)
            lines[key.value] = key.start_mark.line + 1


# YAML 1.1 takes 3e-6 for text, 010 for eight, 1:30 for ninety and 2025-01-01 for a date.
_TAG = "tag:yaml.org,2002:"
_Loader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in rules if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_TAG + "int", re.compile(r"[-+]?[0-9]+(_[0-9]+)*$"), "-+0123456789")
_Loader.add_implicit_resolver(
    _TAG + "float",
    re.compile(r"[-+]?(([0-9][0-9_]*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|\.inf)$"),
    "-+0123456789.",
)
_Loader.yaml_constructors = {
    tag: build
    for tag, build in yaml.SafeLoader.yaml_constructors.items()
    if tag is None or tag.removeprefix(_TAG) in ("null", "bool", "float", "seq", "map")
}
_Loader.add_constructor(_TAG + "str", _text)
_Loader.add_constructor(_TAG + "int", _decimal)
