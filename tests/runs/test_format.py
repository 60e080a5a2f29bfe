"""A checkpoint of format 1, which every later version must read. Never make it anew: add one for each new format."""

from pathlib import Path

from sharing import rows, succeeds
from transformers import AutoModelForCausalLM

from rlvr_lightning.runs.checkpoints import read_checkpoint

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1.ckpt"
REPLY = "\ufffd\ufffdm<s><s>"


def test_format_1_validates_exports_and_resumes(cli):
    succeeds(cli("validate", "--ckpt_path", FIXTURE))
    assert rows(Path("runs/validate-1/predictions.jsonl"))[0]["completion"] == REPLY

    succeeds(cli("export", "--ckpt_path", FIXTURE, "--output", "out"))
    saved = read_checkpoint(FIXTURE)["state_dict"]
    exported = AutoModelForCausalLM.from_pretrained("out").state_dict()
    assert all(exported[name.removeprefix("policy.model.")].equal(tensor) for name, tensor in saved.items())

    succeeds(cli("fit", "--ckpt_path", FIXTURE, "--trainer.max_steps", 3))
    resumed = read_checkpoint("runs/fit-1/last.ckpt")
    assert resumed["callbacks"]["GreedyEval"]["history"].keys() >= {0, 3}
    assert resumed["optimizer_states"][0]["state"][0]["step"] == 3
    assert not any(resumed["state_dict"][name].equal(tensor) for name, tensor in saved.items())
