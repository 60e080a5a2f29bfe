"""Constructors list every argument, so that an editor and `help()` show them. This hands the inherited ones on."""

import inspect
from collections.abc import Mapping
from typing import Any


def inherited(base: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a constructor's `locals()` that are arguments of `base`."""
    return {name: given[name] for name in inspect.signature(base).parameters if name in given}
