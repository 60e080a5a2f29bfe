"""The two promises: programs keep working, and stored runs keep opening. The first release is built from git."""

import inspect
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import first_release
import pytest
from public_api import LIST, losses, public_api
from sharing import succeeds
from small_runs import lines, weights
from tiny import relative_gap

from rlvr_lightning import datamodules, modules

FIRST_RELEASE = "29cea0e"
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def released(tmp_path_factory, model_folder):
    """A folder with what first_release.py leaves when the first release runs it."""
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, "rlvr_lightning"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy has no commit {FIRST_RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    command = [sys.executable, first_release.__file__, model_folder()]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, check=True)
    return folder


def same_numbers(rows, expected):
    """Timings aside, and the counts of tokens that the sampler saves."""
    assert len(rows) == len(expected)
    for row, old in zip(rows, expected, strict=True):
        kept = {name: value for name, value in old.items() if not name.startswith(("train/time", "train/tokens/s"))}
        assert {name: row.get(name) for name in kept} == pytest.approx(kept, rel=2e-3, abs=1e-4)


@pytest.mark.slow
def test_what_the_first_release_made_and_ran_still_works(released, cli, model_folder):
    for kind in first_release.KINDS:
        run = Path(shutil.copytree(released / kind, kind))
        longer = released / f"{kind}-longer"

        root = "--trainer.default_root_dir", f"{kind}-scores"
        succeeds(cli("validate", "--ckpt_path", run / "best.ckpt", "--trust_checkpoint", *root))
        assert lines(f"{kind}-scores/validate-1/predictions.jsonl") == lines(run / "predictions.jsonl")

        succeeds(cli("fit", "--ckpt_path", run / "last.ckpt", "--trust_checkpoint", "--trainer.max_steps", 4))
        same_numbers(lines(run / "metrics.jsonl"), lines(longer / "metrics.jsonl"))
        assert relative_gap(weights(run / "last.ckpt"), weights(longer / "last.ckpt")) < 1e-3
        assert len(list(run.glob("evaluations/*"))) == 3

        succeeds(cli("fit", "--config", longer / "config.yaml", "--output", f"{kind}-again"))
        same_numbers(lines(f"{kind}-again/metrics.jsonl"), lines(longer / "metrics.jsonl"))

    results = json.loads((released / "results.json").read_text())
    assert not list(losses(results["api"], public_api()))
    for name, rows in first_release.subclasses(model_folder()).items():
        same_numbers(rows, results["subclasses"][name])


def test_the_list_of_public_names_only_grows():
    listed = json.loads(LIST.read_text())
    assert not list(losses(listed, public_api()))
    assert listed == public_api(), "Add the new names to the list: python tests/helpers/public_api.py"


def test_the_list_notices_each_kind_of_loss():
    old = {"f": {"in order": ["a", "b"], "by name": ["c"], "required": ["a"]}, "g": None}
    new = {"f": {"in order": ["b", "a"], "by name": ["d"], "required": ["a", "d"]}}
    assert len(list(losses(old, new))) == 4


CLASSES = [
    getattr(package, name) for package in (modules, datamodules) for name in package.__all__ if name[0].isupper()
]


@pytest.mark.parametrize("kind", [kind for kind in CLASSES if kind not in (modules.Tokens, modules.FullySharded)])
def test_a_constructor_lists_its_parents_arguments_with_their_defaults(kind):
    own = inspect.signature(kind).parameters
    parents = [base for base in kind.__mro__ if "__init__" in vars(base) and base.__module__.startswith("rlvr")]
    for parent in parents[1:2]:
        for name, theirs in inspect.signature(parent).parameters.items():
            assert name in own or name == "environment"
            if name in own and own[name].kind is inspect.Parameter.KEYWORD_ONLY:
                assert (own[name].default, own[name].annotation) == (theirs.default, theirs.annotation)
