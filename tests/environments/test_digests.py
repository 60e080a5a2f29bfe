"""A reward's digest changes with its code and its arguments, and with nothing else."""

import re
import sys
import tempfile

import pytest
from own_task import write
from tiny import Letters

from rlvr_lightning.datamodules import EnvironmentDataModule, PromptDataModule
from rlvr_lightning.execution.digests import digest_of


def digest(function, **args):
    return PromptDataModule([{"function": function, "args": args}], time_limit=None).reward_digest


@pytest.mark.parametrize(
    ("function", "name", "values"),
    [
        ("number", "tolerance", (0.01, 5)),
        ("tag_format", "tags", (["a"], ["b"])),
        ("mine.py:Judge", "points", ([0], [50])),
        ("mine.py:Judge", "answer_key", ("label_v1", "label_v2")),
    ],
)
def test_arguments_count_and_scratch_folders_and_keys_do_not(tmp_path, monkeypatch, function, name, values):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = """
        import uuid

        class Judge:
            def __init__(self, **settings): self.folder = str(uuid.uuid4())
            def __call__(self, completions): return []
    """
    write("mine.py", source)
    first, second = ({name: value} for value in values)
    assert digest(function, **first) == digest(function, **first) != digest(function, **second)
    assert digest("mine.py:Judge", api_key="one") == digest("mine.py:Judge", api_key="two")


class Weighted(Letters):
    def __init__(self, weights=(1, 2)):
        super().__init__()
        self._weights = weights
        self.scratch = tempfile.TemporaryDirectory()
        self.name = self.scratch.name[-8:]


def test_an_environment_counts_by_what_it_was_built_with():
    given = Weighted(), Weighted([1, 2]), Weighted(weights=(1, 2)), Weighted([9, 0])
    *same, other = (EnvironmentDataModule(each).reward_digest for each in given)
    assert len(set(same)) == 1 and other not in same


def test_a_notebooks_settings_count_and_its_logs_do_not():
    cell = {"__name__": "__main__", "FORM": re.compile("a"), "POINTS": {"a": 1}, "log": [], "cache": {}}
    exec("def pay(text):\n log.append(text)\n cache[text] = 1\n return FORM.match(text) and POINTS[text]", cell)
    digests = [digest_of(cell["pay"])]
    cell["pay"]("a")
    assert digest_of(cell["pay"]) == digests[0]
    for change in {"FORM": re.compile("b")}, {"POINTS": {"a": 2}}:
        cell.update(change)
        digests.append(digest_of(cell["pay"]))
    assert len(set(digests)) == 3


def test_a_checkout_of_an_installed_package_does_not_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("judged.py", "import psutil, notes\n\ndef reward(completions): return []")
    write("notes.py", "POINTS = 1")
    before = digest("judged.py:reward")
    write("psutil.py", "VERSION = 2")
    assert digest("judged.py:reward") == before
    write("notes.py", "POINTS = 2")
    assert digest("judged.py:reward") != before
