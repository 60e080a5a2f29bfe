"""A command deletes or overwrites only what it wrote, and never mixes scores or weights that do not belong together."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from own_task import flags, write, write_rows
from safetensors.torch import load_file, save_file
from sharing import config, edited, succeeds
from small_runs import lines

from rlvr_lightning.callbacks import GreedyEval
from rlvr_lightning.datamodules import PromptDataModule
from rlvr_lightning.engine.fingerprints import weights_digest
from rlvr_lightning.modules import GRPO
from rlvr_lightning.runs.folder import step_of
from rlvr_lightning.runs.migrations import KEY

pytestmark = pytest.mark.slow
REWARD = "from worth import POINTS\ndef pay(completions, **_): return [POINTS + len(text) / 99 for text in completions]"


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def best_reward(folder):
    return json.loads(Path(folder, "metrics.json").read_text())["reward"]


@pytest.fixture
def first(cli, model_folder):
    write("worth.py", "POINTS = 500")
    write("mine.py", REWARD)
    given = flags(model_folder(), ["mine.py:pay"])
    succeeds(cli("fit", *given, "--output", "run"))
    return given


@pytest.mark.parametrize("change", ["another reward", "an edited helper"])
def test_other_rewards_go_on_in_a_new_folder(cli, first, change):
    before = snapshot("run")
    more = ["--data.rewards", "[number]"] if change == "another reward" else []
    write("worth.py", "POINTS = 0")
    resume = "fit", "--ckpt_path", "run/last.ckpt", "--trust_checkpoint", *more
    assert "Raise --trainer.max_steps" in cli(*resume)[2]
    assert "new folder" in succeeds(cli(*resume, "--trainer.max_steps", 4))
    assert snapshot("run") == before and best_reward("runs/fit-1") < 2 and step_of(Path("runs/fit-1/best.ckpt")) >= 2
    assert "Step 0" not in Path("runs/fit-1/model/README.md").read_text()
    assert "different rewards" in succeeds(cli("report", "run", "runs/fit-1"))


def test_the_same_command_carries_on_after_a_fix_and_sets_the_earlier_run_aside(cli, first):
    before = snapshot("run")
    write("worth.py", "POINTS = 0")
    succeeds(cli("fit", *first, "--output", "run", "--trainer.max_steps", 4))
    [earlier] = Path("run/earlier").iterdir()
    assert snapshot(earlier) == {name: data for name, data in before.items() if name != ".lock"}
    assert best_reward("run") == best_reward("run/model") < 2 and [r["step"] for r in lines("run/metrics.jsonl")] == [
        3,
        4,
    ]


def test_comments_change_nothing_and_a_run_without_digests_resumes_in_place(cli, first):
    write("mine.py", f"# Pays for length.\n\n{REWARD}  # as before")
    resume = "fit", "--ckpt_path", "run/last.ckpt", "--trust_checkpoint", "--trainer.max_steps"
    succeeds(cli(*resume, 3))

    def as_before(checkpoint):
        del checkpoint[KEY]["digests"], checkpoint["callbacks"]["GreedyEval"]["tallies"]
        checkpoint[KEY]["config"]["trainer"] |= {"max_epochs": 1, "limit_val_batches": 0}

    edited("run/last.ckpt", "older.ckpt", as_before)
    Path("older.ckpt").replace("run/last.ckpt")
    write("worth.py", "POINTS = 5000")
    succeeds(cli(*resume, 4))
    assert step_of(Path("run/best.ckpt")) == 4 and not Path("runs").exists() and not Path("run/earlier").exists()


def test_a_best_score_does_not_outlive_its_checkpoint(cli, model_folder):
    write("mine.py", "def fall(prompts, trainer_state, **_): return [-trainer_state.global_step] * len(prompts)")
    succeeds(cli("fit", *flags(model_folder(), ["mine.py:fall"]), "--output", "run"))
    shutil.copy("run/last.ckpt", "moved.ckpt")
    succeeds(cli("fit", "--ckpt_path", "moved.ckpt", "--trust_checkpoint", "--trainer.max_steps", 4))
    assert (best_reward("run"), best_reward("runs/fit-1"), best_reward("runs/fit-1/model")) == (0, -2, -2)


def test_in_python_too(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = write_rows("rows.jsonl", [{"prompt": str(n)} for n in range(8)])
    scores = GreedyEval()

    def fit(points, steps, **resume):
        data = PromptDataModule([lambda completions: [points] * len(completions)], train_file=rows, tasks_per_step=1)
        trainer = Trainer(max_steps=steps, callbacks=[scores], logger=False, enable_checkpointing=False)
        trainer.fit(GRPO(model_folder(), max_new_tokens=2, group_size=2), data, **resume)

    fit(9, 1)
    fit(9, 2, ckpt_path="run-1/last.ckpt")
    before = snapshot("run-1")
    fit(1, 3, ckpt_path="run-1/last.ckpt")
    assert snapshot("run-1") == before and best_reward("run-2/model") == 1 and step_of(Path("run-1/last.ckpt")) == 2


def test_the_users_files_and_edits_stay(cli, model_folder):
    given = "fit", "--config", config(model_folder()), "--output", "run", "--eval.keep", 1
    succeeds(cli(*given))
    Path("run/model/onnx").mkdir()
    own = {"model/onnx/mine.bin": "a", "model/README.md": "My card", "evaluations/step-000002/labels.jsonl": "{}"}
    for name, text in own.items():
        Path("run", name).write_text(text)
    for steps in 5, 6:
        succeeds(cli(*given, "--trainer.max_steps", steps, "--trainer.val_check_interval", 1))
    own["model/README.md.edited-1"] = own.pop("model/README.md")
    assert {name: Path("run", name).read_text() for name in own} == own
    assert "Scores" in Path("run/model/README.md").read_text()

    export = "export", "--ckpt_path", "run/last.ckpt", "--output", "out"
    succeeds(cli(*export)) and succeeds(cli(*export))
    Path("out/README.md").write_text("My card")
    assert cli(*export)[0] == 2 and Path("out/README.md").read_text() == "My card"


@pytest.mark.parametrize("command", ["predict", "collect", "report"])
def test_an_output_that_is_another_file_is_refused(cli, model_folder, command):
    succeeds(cli("fit", "--config", config(model_folder(), steps=1), "--output", "run"))
    write("prompts.txt", "Hello")
    output = Path("mine.html" if command == "report" else "mine.jsonl")
    more = {"predict": ["prompts.txt"], "collect": ["--count", 2], "report": ["run"]}[command]
    given = command, *more, "--output", output, *(["--ckpt_path", "run/last.ckpt"] if command != "report" else [])
    succeeds(cli(*given)) and succeeds(cli(*given))
    Path("mine.jsonl.journal").unlink(missing_ok=True)
    output.write_text('{"id": "1", "prompt": "mine"}\n')
    assert cli(*given)[0] == 2 and "mine" in output.read_text()


def test_an_adapter_meets_only_the_weights_that_it_was_trained_on(cli, model_folder):
    base = Path(shutil.copytree(model_folder(), "base"))
    succeeds(cli("fit", "--config", config(base, lora_rank=2), "--output", "run"))
    weights = load_file(base / "model.safetensors")
    weights["model.norm.weight"][3] += 1e-6
    save_file({name: tensor.clone() for name, tensor in weights.items()}, "changed.safetensors", {"format": "pt"})
    Path("changed.safetensors").replace(base / "model.safetensors")
    stored = "--ckpt_path", "run/last.ckpt"
    for command in ("export", "--output", "out"), ("validate",), ("fit", "--trainer.max_steps", 3):
        code, _, err = cli(*command, *stored)
        assert code == 2 and "have changed" in err
    succeeds(cli("export", *stored, "--output", "adapter", "--adapter"))
    succeeds(cli("export", *stored, "--output", "out", "--model_name_or_path", model_folder()))


def test_the_same_weights_in_shards_and_another_type_have_the_same_digest(tmp_path):
    from tiny import make_model

    model = make_model().to(torch.bfloat16)
    model.save_pretrained(tmp_path / "narrow")
    model.float().save_pretrained(tmp_path / "wide", max_shard_size="30KB")
    assert weights_digest(str(tmp_path / "narrow")) == weights_digest(str(tmp_path / "wide"))


def test_a_pipeline_trains_again_when_a_reward_is_edited_and_keeps_the_users_files(cli, first):
    write("stages.yaml", json.dumps({"stages": {"rl": {"command": "fit", **json.loads(first[1])}}}))
    given = "pipeline", "--config", "stages.yaml", "--output", "all"
    succeeds(cli(*given))
    Path("all/model/notes.txt").write_text("mine")
    assert "Already finished" in succeeds(cli(*given))
    write("worth.py", "POINTS = 0")
    assert "Already finished" not in succeeds(cli(*given))
    assert (
        best_reward("all") < 2
        and Path("all/model/notes.txt").exists()
        and len(list(Path("all/stages").glob("rl*"))) == 2
    )
