"""YAML text, by ruamel.yaml: it knows 3e-6 for a number, and refuses a repeated key."""

import io
import re
from typing import Any

from ruamel.yaml import YAML, SafeRepresenter, Tag
from ruamel.yaml.resolver import VersionedResolver

SWITCHES = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")
TEXTS = re.compile(r"(?s)[0-9]{4}-.*|[-+]?0[box].*|=|\.(nan|NaN|NAN)")  # such as a date, or 0x10


class _Resolver(VersionedResolver):
    """Where the configs that users have stored read otherwise than YAML 1.2."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Tag:
        if isinstance(value, str) and implicit[0]:  # a value with no quotes
            for name, form in ("bool", SWITCHES), ("str", TEXTS):
                if form.fullmatch(value):
                    return Tag(suffix=f"tag:yaml.org,2002:{name}")
        return super().resolve(kind, value, implicit)


class _Representer(SafeRepresenter):
    """Writes what readers of YAML 1.1, such as the Hub and most users' scripts, read the same."""

    def represent_scalar(self, tag: Any, value: str, style: str | None = None, anchor: Any = None) -> Any:
        if str(tag).endswith(":float") and "." not in value:
            value = value.replace("e", ".0e")
        elif str(tag).endswith(":str") and (not value.isprintable() or re.match(r"[-+]?[0-9]|=|\.(nan|N)", value)):
            style = '"'
        return super().represent_scalar(tag, value, style, anchor)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Representer = _Resolver, _Representer
    return yaml


def from_yaml(text: str | bytes, max_depth: int = 0) -> Any:
    yaml = _yaml()
    yaml.max_depth = max_depth
    return yaml.load(text)


def to_yaml(value: object) -> str:
    yaml, text = _yaml(), io.StringIO()
    yaml.default_flow_style = yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 2**30  # a folded line can gain or lose a space
    yaml.dump(value, text)
    return text.getvalue()
