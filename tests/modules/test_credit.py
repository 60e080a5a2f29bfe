"""Credit for turns and tokens, against numbers worked out by hand, and through the real step."""

import functools
import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
from lightning.pytorch import Callback, Trainer
from small_runs import recipe, weights
from transformers import AutoModelForCausalLM

from rlvr_lightning import UserError
from rlvr_lightning.datamodules import EnvironmentDataModule
from rlvr_lightning.environments import Environment, Episode, Feedback, Score, TicTacToe, Turn, World
from rlvr_lightning.modules import GRPO, PPO, Distill, GiGPO, TreeCredit, discounted, rewards_by_turn
from rlvr_lightning.modules.algorithms.forks import Origin, fork_advantages
from rlvr_lightning.modules.step import episodes_of
from rlvr_lightning.rollout import loop
from rlvr_lightning.rollout.players import SolverPlayer

QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


def episode_of(reward, *turns):
    """Each turn is (what the player saw, its ids, optionally its reward)."""
    made = [
        Turn(
            [{"role": "user", "content": seen}], "", len(ids), False, tuple(seen.encode()), ids, reward=[*own, None][0]
        )
        for seen, ids, *own in turns
    ]
    return Episode({"id": "task"}, turns=made, score=Score(reward))


def close(tensors, expected):
    return [tensor.tolist() for tensor in tensors] == [pytest.approx(row, abs=1e-9) for row in expected]


def test_what_a_turn_earns_and_what_follows_it():
    episode = episode_of(10, ("a", (1,), 1), ("b", (1,), 2), ("c", (1,), 3))
    assert rewards_by_turn(episode) == [1, 2, 7] and rewards_by_turn(episode, total=0) == [1, 2, -3]
    assert discounted([1, 2, 8], 0.5) == [4, 6, 8]


@pytest.mark.parametrize("scaled", [False, True])
def test_gigpo_by_equations_3_to_8_of_its_paper(monkeypatch, scaled):
    group = [
        episode_of(1, ("start", (1,)), ("hall", (1, 2))),  # returns 0.5, 1
        episode_of(0, ("start", (2,)), ("cellar", (1,))),  # 0, 0
        episode_of(1, ("start", (3,)), ("hall", (3,)), ("hall", (1,))),  # 0.25, 0.5, 1
    ]
    monkeypatch.setattr(GiGPO, "data", SimpleNamespace(environment=Environment()))
    found = GiGPO("unused", discount=0.5, turn_weight=2, scale_rewards=scaled).token_advantages([group])
    whole, start, hall = (math.sqrt(variance) + 1e-4 if scaled else 1 for variance in (1 / 3, 1 / 16, 1 / 12))
    won, lost = 1 / 3 / whole, -2 / 3 / whole
    assert close(
        found,
        [
            [won + 2 * 0.25 / start, won + 2 / 6 / hall, won + 2 / 6 / hall],
            [lost - 2 * 0.25 / start, lost],
            [won, won - 2 / 3 / hall, won + 2 / 6 / hall],
        ],
    )


def test_an_environment_or_its_worlds_may_name_the_state():
    game = TicTacToe()
    orders = [[f"<move>{cell}</move>" for cell in (*cells, 8)] for cells in ([0, 1], [1, 0])]
    task = {"opener": "model", "moves": [4, 5]}
    one, other = (Episode(task, turns=[Turn([], text) for text in texts]) for texts in orders)
    assert [game.state_of(one, n) == game.state_of(other, n) for n in range(3)] == [True, False, True]

    class Rooms(Environment, World):
        max_turns = 2
        open = lambda self, task: self  # noqa: E731
        start = lambda self: [{"role": "user", "content": "Go"}]  # noqa: E731
        act = lambda self, reply: Feedback(self.start(), state="cellar")  # noqa: E731
        solve = lambda self, *_: "down"  # noqa: E731
        score = World.score

    [episode] = loop.play(Rooms(), SolverPlayer(), [Episode({"id": "a"})])
    assert "Go" in Rooms().state_of(episode, 0) and Rooms().state_of(episode, 1) == "cellar"


def test_tree_credit_by_hand():
    """All begin with 9. Then three choose 1, and have a mean of 2/3, where the group's is 1/2."""
    replies = [(9, 1, 5, 7), (9, 1, 5, 7), (9, 1, 6, 7), (9, 2, 5)]
    group = [episode_of(0, ("task", ids)) for ids in replies]
    first = (2 / 3 - 1 / 2) * 4 / 3
    expected = [[0, first, 0.5, 0]] * 2 + [[0, first, -1, -1], [0, -2 / 3, -2 / 3]]
    assert close(fork_advantages(group, [1, 1, 0, 0], [None] * 4), expected)


def test_a_branch_judges_the_tokens_that_it_copies_and_gets_no_credit_for_them():
    group = [episode_of(0, ("task", ids)) for ids in [(1, 2, 3, 4), (5, 6), (1, 2, 7, 8)]]
    found = fork_advantages(group, [1, 0.25, 0], [None, None, Origin(parent=0, tokens=2)])
    assert close(found, [[0.25, 0.25, 1, 1], [-0.25, -0.25], [0, 0, -1, -1]])


def test_tree_credit_is_unbiased_by_enumeration_and_plain_differences_are_not():
    """A toy policy takes two tokens, sees a coin, and takes one more. Every group of 3 episodes is listed."""
    torch.manual_seed(0)
    logits = torch.randn(2, 2, 2, 3, dtype=torch.float64, requires_grad=True)
    rewards = torch.rand(2, 2, 2, 2, dtype=torch.float64)

    def logps(a, b, coin, c):
        chosen = [(logits[0, 0, 0, 0], a), (logits[a, 0, 0, 1], b), (logits[a, b, coin, 2], c)]
        return torch.stack([torch.nn.functional.logsigmoid(logit if token else -logit) for logit, token in chosen])

    plays = list(itertools.product((0, 1), repeat=4))
    chance = {play: logps(*play).sum().exp() / 2 for play in plays}
    (true,) = torch.autograd.grad(sum(chance[play] * rewards[play] for play in plays), logits)

    def plain_differences(group, returns):
        """The value below a fork less the value at it, for each token up to the next fork."""
        for play in group:
            values = [[r for other, r in zip(group, returns, strict=True) if other[:n] == play[:n]] for n in range(5)]
            steps = [(values[n], values[n + 1]) for n in (0, 1, 3)]
            forks = [sum(b) / len(b) - sum(a) / len(a) if len(a) > len(b) else None for a, b in steps]
            yield torch.tensor(list(itertools.accumulate([0.0, *forks], lambda last, new: new or last))[1:])

    ours, plain = (dict.fromkeys(plays, 0) for _ in range(2))
    for group in itertools.combinations_with_replacement(plays, 3):
        weight = len(set(itertools.permutations(group))) * math.prod(chance[play].item() for play in group) / 3
        returns = [rewards[play].item() for play in group]
        episodes = [episode_of(0, ("task", (a, b)), (f"{a}{b}{coin}", (c,))) for a, b, coin, c in group]
        for totals, found in (
            (ours, fork_advantages(episodes, returns, [None] * 3)),
            (plain, plain_differences(group, returns)),
        ):
            for play, advantages in zip(group, found, strict=True):
                totals[play] = totals[play] + weight * advantages
    ours, plain = (
        torch.autograd.grad(sum(logps(*p) @ each[p].double() for p in plays), logits)[0] for each in (ours, plain)
    )
    assert (ours - true).abs().max() < 1e-10
    assert torch.cosine_similarity(plain.flatten(), true.flatten(), dim=0) < 0.999


def test_gae_by_equation_16_of_its_paper():
    episode = episode_of(3, ("a", (1, 2), 1), ("b", (3,)))
    values = torch.tensor([0.5, 1.0, 4.0], dtype=torch.float64)
    # The surprises are 0 + 0.5·1 − 0.5, 1 + 0.5·4 − 1 and 2 − 4.
    assert close([PPO("unused", discount=0.5, gae_lambda=0.5).gae(episode, 3, values)], [[0.375, 1.5, -2]])
    assert close([PPO("unused").gae(episode, 3, values)], [[2.5, 2, -2]])


class Watch(Callback):
    def on_train_start(self, trainer, module):
        if head := module.policy.value_head:
            head.weight.data = torch.linspace(-0.2, 0.1, len(head.weight))
        trained = dict(module.policy.named_parameters())

        def keep(*_):
            self.gradient = {name.removeprefix("model."): weight.grad.clone() for name, weight in trained.items()}

        trainer.optimizers[0].register_step_pre_hook(keep)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.groups, self.metrics = outputs["groups"], dict(trainer.callback_metrics)


def one_step(module, environment=None):
    watch = Watch()
    trainer = Trainer(accelerator="cpu", max_steps=1, limit_val_batches=0, callbacks=[watch], **QUIET)
    trainer.fit(module, EnvironmentDataModule(environment or tiny.Letters(3), 2, dev_size=1))
    return watch


def forward(model, episode, temperature):
    """Log-probabilities and the head's input at an episode's reply tokens, by transformers alone."""
    logps, states = [], []
    for turn in episode.turns:
        output = model(torch.tensor([turn.context + turn.ids]), output_hidden_states=True)
        replying = slice(len(turn.context) - 1, -1)
        logps.append((output.logits[0, replying] / temperature).log_softmax(-1)[range(len(turn.ids)), turn.ids])
        states.append(output.hidden_states[-1][0, replying])
    return torch.cat(logps), torch.cat(states)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), "gpt2")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GiGPO", "TreeCredit", "branches", "PPO", "Distill", "hint"])
def test_the_gradient_is_the_formulas_on_any_cut_and_path(model_folder, teacher, name):
    kind = {
        "GiGPO": GiGPO,
        "TreeCredit": TreeCredit,
        "branches": functools.partial(TreeCredit, branches=3),
        "PPO": functools.partial(PPO, value_weight=0.7),
        "Distill": functools.partial(Distill, teacher_name_or_path=teacher, reward_weight=2),
        "hint": functools.partial(Distill, hint="It is {number}."),
    }[name]
    settings = {"group_size": 6, "max_new_tokens": 4, "temperature": 0.3, "learning_rate": 0, "max_grad_norm": None}
    module = kind(model_folder(), **settings)
    whole = one_step(module)
    episodes = episodes_of(whole.groups)
    assert len(episodes) == 12 and whole.metrics["train/logprob_gap"] < 1e-4

    model, other = (AutoModelForCausalLM.from_pretrained(folder).eval() for folder in (model_folder(), teacher))
    logps, states = zip(*(forward(model, episode, 0.3) for episode in episodes), strict=True)
    logp = torch.cat(logps)
    lengths = torch.tensor(list(map(len, logps)))
    rewards = torch.tensor([episode.score.reward for episode in episodes])
    head = {}
    if name == "PPO":
        head = {"value_head.weight": torch.linspace(-0.2, 0.1, 32), "value_head.bias": torch.zeros(1)}
        weight, bias = (each.requires_grad_() for each in head.values())
        error = rewards.repeat_interleave(lengths) - (torch.cat(states) @ weight + bias)
        advantage = (error - error.mean()) / (error.std(correction=0) + 1e-4)
        loss = (-advantage.detach() * logp + 0.7 * error.square() / 2).mean()
    elif name in ("Distill", "hint"):
        seen = episodes if name == "Distill" else list(map(functools.partial(hinted, module.chat), episodes))
        taught = torch.cat([forward(other if name == "Distill" else model, each, 0.3)[0] for each in seen])
        earned = (rewards.view(2, 6) - rewards.view(2, 6).mean(1, keepdim=True)).flatten().repeat_interleave(lengths)
        loss = (-(taught - logp + module.reward_weight * earned).detach() * logp).mean()
        assert whole.metrics["train/teacher_kl"] == pytest.approx((logp - taught).mean().item(), rel=1e-3)
    else:
        advantages = [each.expand(n) for each, n in zip(module.token_advantages(whole.groups), lengths, strict=True)]
        assert any(each.std() > 0 for each in advantages if len(each) > 1)
        loss = -(torch.cat(advantages) * logp).sum() / (len(logp) if name == "GiGPO" else 12)
    loss.backward()
    expected = {key: weight.grad for key, weight in [*model.named_parameters(), *head.items()]}
    others = [
        one_step(kind(model_folder(), **settings, **each))
        for each in ({"micro_batch_tokens": 1}, {"token_tree": False})
    ]
    for run in whole, *others:
        assert tiny.relative_gap(run.gradient, expected) < 1e-3

    by_seed = {episode.seed: [i for turn in episode.turns for i in turn.ids] for episode in episodes}
    origins = getattr(module, "origins", {})
    assert len(origins) == 6 * (name == "branches")
    assert all(by_seed[seed][:kept] == by_seed[parent][:kept] for seed, (parent, kept) in origins.items())


def hinted(chat, episode):
    hint = chat.encode(f"\n\nIt is {episode.task['number']}.")
    end = [place for place, token in enumerate(episode.turns[0].context) if token == chat.end_id][1]
    turns = [replace(turn, context=turn.context[:end] + hint + turn.context[end:]) for turn in episode.turns]
    return replace(episode, turns=turns)


def test_a_hook_of_the_wrong_shape_is_named(model_folder):
    class ByTurn(GRPO):
        def token_advantages(self, groups):
            return [torch.ones(len(episode.turns)) for episode in episodes_of(groups)]

    with pytest.raises(UserError, match="one for each token"):
        one_step(ByTurn(model_folder(), max_new_tokens=3))


def test_a_teacher_that_cannot_serve_is_refused_at_the_start(cli, model_folder, tmp_path):
    tiny.save_model(tmp_path / "other")
    tiny.make_tokenizer(special=["<b>"]).save_pretrained(tmp_path / "other")
    for settings, cause in [
        ({"teacher_name_or_path": "other"}, "another vocabulary"),
        ({"hint": "{answer}"}, "has only: id, number"),
        ({}, "needs --model.teacher_name_or_path"),
    ]:
        code, out, err = cli("fit", *recipe(model_folder(), "Distill", **settings))
        assert code == 2 and cause in err and "dev at step" not in out


@pytest.mark.parametrize("rank", [0, 2])
def test_the_value_head_is_in_the_checkpoint_and_not_in_the_export(cli, model_folder, rank):
    assert (
        cli("fit", *recipe(model_folder(), "PPO", lora_rank=rank), "--model.group_size", 1, "--output", "run")[0] == 0
    )
    assert weights("run/last.ckpt")["policy.value_head.weight"].any()
    _, report = AutoModelForCausalLM.from_pretrained("run/model", output_loading_info=True)
    assert not report["unexpected_keys"] and not report["missing_keys"]
    assert cli("validate", "--ckpt_path", "run/best.ckpt", "--trust_checkpoint")[0] == 0
