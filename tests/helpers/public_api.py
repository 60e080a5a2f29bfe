"""The public names and their arguments. After adding any: python tests/helpers/public_api.py"""

import importlib
import importlib.util
import inspect
import json
from pathlib import Path

LIST = Path(__file__).parents[1] / "fixtures" / "public_api.json"
PACKAGES = ["", ".callbacks", ".datamodules", ".engine.samplers", ".environments", ".modules", ".workflows"]
PACKAGES += [".environments.adapters"]


def _ours(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("rlvr_lightning")]


def _arguments(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return {
        "in order": [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD],
        "by name": [each.name for each in parameters if each.kind is each.KEYWORD_ONLY],
        "required": [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name],
    }


def _constructor(kind):
    """With the arguments that `**kwargs` hands on."""
    chain = [vars(base)["__init__"] for base in _ours(kind) if "__init__" in vars(base)]
    found = _arguments(chain[0]) if chain else {"in order": [], "by name": [], "required": []}
    for function, parent in zip(chain, chain[1:], strict=False):
        if not inspect.getfullargspec(function).varkw:
            break
        more = _arguments(parent)
        known = {*found["in order"], *found["by name"], *more["required"]}
        found["by name"] += [name for name in more["in order"] + more["by name"] if name not in known]
    return found


def public_api():
    """From a dotted name to its arguments, or to None if it takes none. Lightning's hooks are Lightning's."""
    found = {}
    for package in PACKAGES:
        if importlib.util.find_spec(f"rlvr_lightning{package}") is None:
            continue
        module = importlib.import_module(f"rlvr_lightning{package}")
        for name in module.__all__:
            value = getattr(module, name)
            path = f"{package}.{name}".lstrip(".")
            found[path] = _arguments(value) if inspect.isfunction(value) else None
            if not inspect.isclass(value) or not _ours(value):
                continue
            found[path] = _constructor(value)
            theirs = {key for base in value.__mro__ if base not in _ours(value) for key in vars(base)}
            for key in {key for base in _ours(value) for key in vars(base) if key[0] != "_"} - theirs:
                member = inspect.getattr_static(value, key)
                found[f"{path}.{key}"] = _arguments(member) if inspect.isfunction(member) else None
    return dict(sorted(found.items()))


def losses(old, new):
    """What a program that was written against `old` would miss in `new`."""
    for name, before in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif before:
            now = new[name]
            if now["in order"][: len(before["in order"])] != before["in order"]:
                yield f"{name} took {before['in order']}, in that order"
            for argument in set(before["by name"]) - {*now["in order"], *now["by name"]}:
                yield f"{name} has lost {argument}"
            for argument in set(now["required"]) - set(before["required"]):
                yield f"{name} now requires {argument}"


def as_lines(api):
    return "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in api.items()) + "\n}\n"


if __name__ == "__main__":
    lost = list(losses(json.loads(LIST.read_text()), public_api()))
    assert not lost, lost
    LIST.write_text(as_lines(public_api()))
