"""YAML and JSON configs."""

import json
import re
from pathlib import Path
from typing import Any

from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from rlvr_lightning.configs.yaml_text import from_yaml
from rlvr_lightning.datamodules.reading.text import MAX_DEPTH, TOO_DEEP, read_text
from rlvr_lightning.errors import UserError, brief, require

MAX_CONFIG_BYTES = 1_000_000
MAX_VALUES = 20_000  # with aliases written out


def read_config(path: str | Path) -> dict[str, Any]:
    """A config's settings, as plain data."""
    text = read_text(path, MAX_CONFIG_BYTES)
    try:
        config = from_yaml(text, MAX_DEPTH)
        _check_size(config)
        config = json.loads(json.dumps(config))  # plain data alone, with the halves of a JSON-escaped emoji joined
    except MaxDepthExceededError as error:
        raise UserError(f"{path}: {TOO_DEEP}") from error
    except MarkedYAMLError as error:
        raise UserError(f"{path}, {_describe(error, text)}") from error
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (YAMLError, AssertionError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise UserError(f"{path}: cannot read a value ({brief(error)}). Put it in quotes, or remove it.") from error
    require(config and isinstance(config, dict), f"{path} holds no settings. Write them as `name: value` lines.")
    return config


def _describe(error: MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    cause = ", ".join(filter(None, [error.context, error.problem])).rstrip(".")
    cause = cause.partition(" with value ")[0]  # of a repeated key, which may be long or secret
    if error.context_mark and error.context_mark.line + 1 != line:
        cause += f" (it starts on line {error.context_mark.line + 1})"
    if re.search("[\t\xa0]", "".join(text.split("\n")[max(0, line - 2) : line])):
        cause += ". Replace the tabs or no-break spaces here with plain spaces"
    return f"line {line}: {cause}."


def _check_size(config: object) -> None:
    """A few aliases can stand for millions of values, or for an endless nest of them."""
    waiting = [(config, 1)]
    for _ in range(MAX_VALUES):
        if not waiting:
            return
        value, depth = waiting.pop()
        require(depth <= MAX_DEPTH, f"with its aliases written out, {TOO_DEEP}")
        if isinstance(value, dict | list | tuple):
            waiting += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
    require(not waiting, f"the config has over {MAX_VALUES:,} values, counting aliases. Move data to a file.")
