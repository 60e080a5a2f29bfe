"""The modules in a plain Trainer, on one device."""

import json

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from tiny import Letters, relative_gap
from transformers import AutoModelForCausalLM

from rlvr_lightning import UserError
from rlvr_lightning.callbacks import GreedyEval
from rlvr_lightning.datamodules import ConversationDataModule, EnvironmentDataModule
from rlvr_lightning.environments import Score
from rlvr_lightning.modules import GRPO, SFT
from rlvr_lightning.runs.checkpoints import read_checkpoint


class Watch(Callback):
    def __init__(self):
        self.steps, self.gradients, self.weights = [], [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append({n: p.grad.clone() for n, p in module.named_parameters() if p.grad is not None})

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.steps.append({name.removeprefix("train/"): value for name, value in outputs["metrics"].items()})
        self.weights.append({name: tensor.clone() for name, tensor in module.state_dict().items()})


@pytest.fixture
def fit(tmp_path):
    def run(module, data=None, steps=1, callbacks=(), **options):
        watch = Watch()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer = Trainer(max_steps=steps, default_root_dir=tmp_path, callbacks=[watch, *callbacks], **quiet | options)
        trainer.fit(module, datamodule=data or letters())
        return watch

    return run


def letters(environment=None):
    return EnvironmentDataModule(environment or Letters(), tasks_per_step=3, dev_size=4)


@pytest.fixture
def grpo(model_folder):
    return lambda name="qwen2", **options: GRPO(model_folder(name), **{"max_new_tokens": 5, "group_size": 4} | options)


def test_it_learns_and_leaves_its_files(fit, grpo, tmp_path):
    watch = fit(grpo(learning_rate=1e-2, group_size=16), steps=15, callbacks=[GreedyEval()])
    assert watch.steps[-1]["reward"] > watch.steps[0]["reward"] + 0.2
    run = tmp_path / "run-1"
    assert sorted(path.name for path in (run / "evaluations").iterdir()) == ["step-000000", "step-000015"]
    assert read_checkpoint(run / "last.ckpt")["global_step"] == 15
    best = GRPO.load_from_checkpoint(run / "best.ckpt").policy.model.state_dict()
    assert relative_gap(AutoModelForCausalLM.from_pretrained(run / "model").state_dict(), best) == 0


@pytest.mark.parametrize("name", ["qwen2", "lfm2"])
def test_several_turns_give_the_plain_paths_episodes_and_gradient(fit, grpo, name):
    tree, plain = (fit(grpo(name, token_tree=on, temperature=0.5), letters(Letters(3))) for on in (True, False))
    assert tree.steps[0]["reward"] == plain.steps[0]["reward"] and tree.steps[0]["reply_tokens"] > 5
    assert tree.steps[0]["logprob_gap"] < 1e-5 and tree.steps[0]["tokens/saved"] > 0.3
    assert relative_gap(tree.gradients[0], plain.gradients[0]) < 1e-5


def test_an_architecture_off_the_tree_trains(fit, grpo):
    (step,) = fit(grpo("bloom")).steps
    assert step["grad_norm"] > 0 and step["logprob_gap"] < 1e-4


def test_the_reference_is_frozen_and_only_kept_for_a_kl_term(fit, grpo):
    module = grpo(beta=0.1, learning_rate=1e-2)
    kl = [step["kl"] for step in fit(module, steps=2).steps]
    assert kl[0] == 0 and kl[1] > 0.01
    start = AutoModelForCausalLM.from_pretrained(module.spec.name)
    assert relative_gap(module.reference.frozen, {f"model.{n}": p.detach() for n, p in start.named_parameters()}) == 0
    fit(module := grpo())
    assert module.reference is None


def test_inner_updates_count_as_one_step_and_clip(fit, grpo):
    module = grpo(updates_per_step=3, learning_rate=1e-2)
    watch = fit(module, steps=2)
    assert module.global_step == len(watch.steps) == 2 and watch.steps[0]["clip_share"] > 0
    assert {int(state["step"]) for state in module.trainer.optimizers[0].state.values()} == {6}


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.slow
def test_bf16_mixed_reaches_every_tensor_and_sees_new_weights(fit, grpo, lora_rank):
    module = grpo("lfm2", beta=0.1, updates_per_step=2, learning_rate=1e-2, lora_rank=lora_rank)
    watch = fit(module, precision="bf16-mixed")
    assert module.policy.on_tree and watch.steps[0]["clip_share"] > 0
    assert all(gradient.any() and gradient.dtype == torch.float32 for gradient in watch.gradients[0].values())


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"precision": "bf16-true"}, "bf16-mixed"),
        ({"steps": 0}, "validate"),
        ({"steps": -1, "max_epochs": 2}, "max_steps"),
    ],
)
def test_trainer_settings_that_would_mislead_are_refused(fit, grpo, options, fix):
    with pytest.raises(UserError, match=fix):
        fit(grpo(), **options)


def test_clipping_the_schedule_and_another_optimizer(fit, grpo):
    schedule = {"warmup_steps": 2, "schedule": "linear", "decay_steps": 2, "final_rate_share": 0.0}
    watch = fit(grpo(optimizer="torch.optim.SGD", learning_rate=1.0, max_grad_norm=0.01, **schedule), steps=6)
    assert [step["learning_rate"] for step in watch.steps] == [0.5, 1.0, 1.0, 0.5, 0.0, 0.0]
    moved = torch.cat([(watch.weights[3][name] - tensor).flatten() for name, tensor in watch.weights[2].items()])
    assert watch.steps[3]["grad_norm"] > 0.1 and moved.norm().item() == pytest.approx(0.5 * 0.01, rel=1e-2)


class Constant(Letters):
    def score(self, task, replies):
        return 0.1


def test_a_step_with_nothing_to_teach_still_steps(fit, grpo):
    module = grpo()
    (step,) = fit(module, letters(Constant())).steps
    assert (step["equal_groups"], step["tokens/trained"], step["grad_norm"]) == (1, 0, 0)
    assert {int(state["step"]) for state in module.trainer.optimizers[0].state.values()} == {1}


def test_a_nan_skips_the_update_and_a_run_of_them_stops(fit, model_folder, caplog):
    class Poisoned(GRPO):
        bad = {1}

        def token_loss(self, tokens):
            return super().token_loss(tokens) * (torch.nan if self.global_step in self.bad else 1)

    watch = fit(Poisoned(model_folder(), max_new_tokens=4), steps=3)
    assert relative_gap(watch.weights[1], watch.weights[0]) == 0 < relative_gap(watch.weights[2], watch.weights[1])
    assert watch.steps[1]["skipped_updates"] == 1 and "not finite" in caplog.text
    Poisoned.bad = range(99)
    with pytest.raises(UserError, match="in a row"):
        fit(Poisoned(model_folder(), max_new_tokens=4), steps=9)


def test_prompts_over_the_limit_are_counted_and_all_of_them_is_an_error(fit, grpo, caplog):
    class Uneven(Letters):
        def start(self, task):
            return [{"role": "user", "content": "7" * (60 if task["number"] % 2 else 1)}]

    steps = fit(grpo(max_episode_tokens=40), letters(Uneven()), steps=3).steps
    assert 0 < sum(step["over_limit"] for step in steps) < 36 and caplog.text.count("max_episode_tokens") == 1
    with pytest.raises(UserError, match="max_episode_tokens"):
        fit(grpo(max_episode_tokens=5))


@pytest.mark.parametrize(
    ("scores", "best"),
    [
        ([(0, 0.1), (1, 0.2), (0, 0.9), (0, 0.9)], 1),  # the true score, not the shaped reward
        ([(1, 0.1), (1, 0.3), (1, 0.2), (0, 0.9)], 1),
        ([(1, 0.3), (0, 0.0), (1, 0.3), (0, 0.0)], 2),
        ([(1, 0.3), (0, 0.0), (0, 0.3), (0, 0.0)], 0),
    ],
)
@pytest.mark.slow
def test_best_is_by_accuracy_then_reward_then_the_later_step(fit, grpo, tmp_path, scores, best):
    module = grpo()

    class ByStep(Letters):
        def score(self, task, replies):
            accuracy, reward = scores[module.global_step]
            return Score(reward, {"accuracy": bool(accuracy)})

    fit(module, letters(ByStep()), steps=3, callbacks=[GreedyEval()], val_check_interval=1)
    assert [read_checkpoint(tmp_path / "run-1" / name)["global_step"] for name in ("best.ckpt", "last.ckpt")] == [
        best,
        3,
    ]


def test_evaluation_has_its_own_limit_and_pass_at_k(fit, grpo, tmp_path):
    fit(grpo(), callbacks=[GreedyEval(max_new_tokens=2, samples=6)])
    metrics = json.loads((tmp_path / "run-1" / "metrics.json").read_text())
    assert metrics["reply_tokens"] == 2
    assert 0 < metrics["pass@1"] < metrics["pass@2"] < metrics["pass@4"] <= metrics["pass@6"] <= 1


def conversations(tmp_path, texts, **options):
    rows = [
        [{"role": role, "content": f"{text} {i}"} for i, role in enumerate(["user", "assistant"] * (1 + len(text) % 2))]
        for text in texts
    ]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return ConversationDataModule(train_file=str(tmp_path / "chats.jsonl"), tasks_per_step=len(texts), **options)


TEXTS = ["hello", "hello the", "again", "the move", "x", "think", "answer", "Say"]


def test_sft_is_the_mean_loss_of_the_replies_however_it_is_cut(fit, model_folder, tmp_path):
    data = conversations(tmp_path, TEXTS, environment=Letters())
    modules = [SFT(model_folder(), micro_batch_tokens=size, max_grad_norm=None) for size in (1, 70, 9999)]
    watches = [fit(module, data) for module in modules]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_folder()), modules[0].chat.tokenizer
    losses = []
    for task in data.train_pool:
        messages = task["messages"]
        for index in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, return_dict=False)
            reply = tokenizer.encode(messages[index]["content"] + "<|im_end|>")
            logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none"))
    torch.cat(losses).mean().backward()
    expected = {f"policy.model.{name}": parameter.grad for name, parameter in model.named_parameters()}
    assert all(relative_gap(watch.gradients[0], expected) < 1e-5 for watch in watches)


def test_sft_rows_over_the_limit_are_counted_never_cut(fit, model_folder, tmp_path, caplog):
    fit(SFT(model_folder(), max_episode_tokens=99), conversations(tmp_path, [*TEXTS, "9" * 80], environment=Letters()))
    assert "1 of 9 conversations are over" in caplog.text
    with pytest.raises(UserError, match="All 8"):
        fit(SFT(model_folder(), max_episode_tokens=5), conversations(tmp_path, TEXTS, environment=Letters()))


def test_sft_without_an_environment_holds_conversations_out(fit, model_folder, tmp_path):
    data = conversations(tmp_path, TEXTS, dev_size=2)
    fit(SFT(model_folder(), max_new_tokens=3), data, callbacks=[GreedyEval()])
    assert len(data.train_pool) == 6 and not [task for task in data.dev_tasks if task in data.train_pool]
    assert (tmp_path / "run-1" / "model" / "README.md").exists()


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "user", "content": "a"}], "no reply"),
        ([{"role": "user", "content": "a"}, {"role": "robot", "content": "b"}], "unknown role 'robot'"),
        ([{"role": "user", "content": "a"}, {"role": "assistant", "content": None}], "not text"),
        ([{"role": "user"}], "content"),
        (7, "must be a list"),
    ],
)
def test_a_bad_conversation_is_named_by_line(tmp_path, messages, cause):
    data = conversations(tmp_path, TEXTS)
    with (tmp_path / "chats.jsonl").open("a") as file:
        file.write(json.dumps({"messages": messages}))
    with pytest.raises(UserError, match=f"chats.jsonl, line 9: .*{cause}"):
        data.setup("fit")
