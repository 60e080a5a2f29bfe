import json
import threading
from pathlib import Path

import mock_hub
import pytest
import torch
from safetensors.torch import load
from sharing import config, succeeds
from transformers import AutoModelForCausalLM

from rlvr_lightning import UserError
from rlvr_lightning.callbacks import HubPush, hub_push
from rlvr_lightning.runs.checkpoints import read_checkpoint
from rlvr_lightning.runs.hub import download
from rlvr_lightning.runs.migrations import KEY

RUN = Path("runs/fit-1")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(hub_push, "RETRY_SECONDS", (0.01, 0.01))
    with mock_hub.serving(monkeypatch, tmp_path / "cache") as server:
        yield server


def assert_holds(weights, checkpoint):
    saved = read_checkpoint(checkpoint)["state_dict"]
    assert all(torch.equal(weights[name.removeprefix("policy.model.")], tensor) for name, tensor in saved.items())


def test_a_pushed_run_loads_validates_and_resumes_and_never_pushes_again(cli, hub, model_folder):
    flags = "--hub.repo_id", "model", "--hub.checkpoint", "true", "--loggers", "csv"
    text = succeeds(cli("fit", "--config", config(model_folder()), *flags))
    files = hub.files["me/model"]
    assert hub.private["me/model"] and len(hub.commits) == 1 and not (RUN / ".hub").exists()
    assert b'name = "me/model"' in files["README.md"]
    assert json.loads(files["metrics.json"]) == json.loads((RUN / "metrics.json").read_text())
    assert_holds(AutoModelForCausalLM.from_pretrained("me/model").state_dict(), RUN / "best.ckpt")
    written = [path.read_bytes() for path in RUN.rglob("*") if path.is_file()]
    assert not any(mock_hub.TOKEN.encode() in data for data in [text.encode(), *written, *files.values()])

    hub.requests.clear()
    succeeds(cli("validate", "--ckpt_path", RUN / "last.ckpt"))
    assert not hub.requests
    succeeds(cli("validate", "--ckpt_path", "hf://me/model/last.ckpt"))
    succeeds(cli("fit", "--ckpt_path", "hf://me/model@main/last.ckpt", "--trainer.max_steps", 3))
    assert not any(request.startswith(("POST", "PUT")) for request in hub.requests)
    assert not Path("runs/fit-2/metrics.csv").exists()

    succeeds(cli("fit", "--ckpt_path", RUN / "last.ckpt", "--trainer.max_steps", 3))  # one's own goes on pushing
    assert hub.commits == ["Weights of step 2", "Weights of step 3"]
    assert_holds(load(files["model.safetensors"]), "runs/fit-2/last.ckpt")


def test_training_goes_on_unchanged_while_a_snapshot_is_pushed(cli, hub, model_folder, monkeypatch):
    succeeds(cli("fit", "--config", config(model_folder(), steps=2)))
    succeeds(cli("fit", "--config", config(model_folder(), steps=5)))
    trained, waited, pushes = threading.Event(), [], []
    monkeypatch.setattr(HubPush, "on_train_end", lambda *arguments: trained.set())
    hub.before_commit = lambda: (waited.append(trained.wait(60)), pushes.append(dict(hub.files["me/model"])))
    flags = "--hub.repo_id", "me/model", "--hub.every_n_steps", 2, "--hub.weights", "latest"
    succeeds(cli("fit", "--config", config(model_folder(), steps=5), *flags))
    assert waited == [True, True] and hub.commits == ["Weights of step 2", "Weights of step 5"]
    assert_holds(load(pushes[1]["model.safetensors"]), "runs/fit-1/last.ckpt")
    assert_holds(load(hub.files["me/model"]["model.safetensors"]), "runs/fit-2/last.ckpt")


@pytest.mark.parametrize("failures", [2, 99])
def test_an_outage_is_retried_and_reported(cli, hub, model_folder, failures):
    hub.failures = failures
    text = succeeds(cli("fit", "--config", config(model_folder()), "--hub.repo_id", "me/model"))
    assert text.count("Trying again") == 2 and (RUN / "model/model.safetensors").exists()
    assert bool(hub.commits) == (failures == 2) == ("To push by hand" not in text)
    if not hub.commits:
        hub.failures = 0
        succeeds(cli(*text.partition("To push by hand: rlvr-lightning")[2].splitlines()[0].split()))
    assert_holds(load(hub.files["me/model"]["model.safetensors"]), RUN / "best.ckpt")


@pytest.mark.parametrize(
    ("token", "flags", "message"),
    [
        ("", ["me/model"], "hf auth login"),
        (mock_hub.TOKEN, ["me/a/b"], "OWNER/NAME"),
        (mock_hub.TOKEN, ["other/model"], "Cannot push to other/model"),
        (mock_hub.READ_TOKEN, ["me/public", "--hub.private", "false"], "write access"),
        (mock_hub.TOKEN, ["me/public"], "--hub.private false"),
        (mock_hub.TOKEN, ["me/model", "--hub.adapter", "true"], "--model.lora_rank"),
    ],
    ids=["no token", "bad name", "not one's own", "read token", "public", "no adapter"],
)
def test_a_push_that_cannot_work_fails_before_the_model_loads(cli, hub, monkeypatch, token, flags, message):
    hub.files["me/public"], hub.private["me/public"] = {}, False
    monkeypatch.setenv("HF_TOKEN", token)
    code, _, err = cli("fit", "--config", config("./no-such-model"), "--hub.repo_id", *flags)
    assert code == 2 and message in err and not list(Path().glob("runs/*"))


def test_an_adapter_names_its_hub_base_and_takes_the_place_of_a_merged_push(cli, hub, model_folder):
    from peft import AutoPeftModelForCausalLM

    hub.files["org/base"] = {path.name: path.read_bytes() for path in Path(model_folder()).iterdir()}
    hub.files["org/base"]["README.md"], hub.private["org/base"] = b"---\nlicense: apache-2.0\n---\n", False
    succeeds(cli("fit", "--config", config("org/base", lora_rank=2), "--hub.repo_id", "me/model"))
    files, ids = hub.files["me/model"], torch.arange(8)[None]
    merged = AutoModelForCausalLM.from_pretrained("me/model")(ids).logits
    files["notes.md"] = b"mine"
    succeeds(cli("export", "--ckpt_path", RUN / "best.ckpt", "--adapter", "--push", "me/model"))
    assert "notes.md" in files and not {"config.json", "model.safetensors"} & files.keys()
    assert b"base_model: org/base\n" in files["README.md"] and b"license: apache-2.0\n" in files["README.md"]
    torch.testing.assert_close(
        AutoPeftModelForCausalLM.from_pretrained("me/model")(ids).logits, merged, atol=1e-4, rtol=0
    )
    assert read_checkpoint(RUN / "best.ckpt")[KEY]["base"] == "org/base"


@pytest.mark.parametrize("name", ["hf://me/model", "hf://me/missing/last.ckpt"])
def test_a_checkpoint_that_is_not_on_the_hub(cli, name):
    code, _, err = cli("validate", "--ckpt_path", name)
    assert code == 2 and "hf://" in err


@pytest.mark.parametrize(
    ("status", "advice"), [(429, "Try again later"), (503, "Try again later"), (401, "hf auth login")]
)
def test_a_failing_hub_never_gives_an_older_checkpoint(hub, monkeypatch, status, advice):
    hub.files["me/model"], hub.private["me/model"] = {"last.ckpt": b"step 100"}, False
    assert download("hf://me/model/last.ckpt").read_bytes() == b"step 100"
    with pytest.raises(UserError, match="no such file"):
        download("hf://me/model/best.ckpt")
    with pytest.raises(UserError, match="no such repo"):
        download("hf://me/other/last.ckpt")
    hub.answer = lambda *_: (status, {"error": "Come back at noon"})
    with pytest.raises(UserError, match=rf"status {status}.*{advice}"):
        download("hf://me/model/last.ckpt")


def test_a_full_quota_is_not_taken_for_an_outage(cli, hub, model_folder):
    answer, tries = hub.answer, []

    def full(method, path, *rest):
        if path.endswith("commit/main"):
            tries.append(path)
            return 403, {"error": "Private storage is used up"}
        return answer(method, path, *rest)

    hub.answer = full
    text = succeeds(cli("fit", "--config", config(model_folder()), "--hub.repo_id", "model"))
    assert "Private storage is used up" in text and "super_squash_history" in text and len(tries) == 1
