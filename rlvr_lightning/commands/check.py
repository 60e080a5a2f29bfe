"""rlvr-lightning check"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from jsonargparse import ArgumentParser

from rlvr_lightning.datamodules import ConversationDataModule, EnvironmentDataModule
from rlvr_lightning.environments import Environment, Episode, Task
from rlvr_lightning.errors import printable, require
from rlvr_lightning.modules import PolicyGradient
from rlvr_lightning.modules.model import ModelModule
from rlvr_lightning.modules.policy_gradient import Group, equal_rewards
from rlvr_lightning.rollout import loop
from rlvr_lightning.rollout.metrics import means
from rlvr_lightning.seeds import derive, seeded
from rlvr_lightning.workflows.settings import Settings

MEASURED = 500  # prompts of each split whose tokens are counted
GENERATED = 32  # fewer of those that have to be made, since a generator can be slow
SHOWN = 3
SHOWN_CHARACTERS = 2000
TRIALS = 4


def _arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--tasks", type=int, default=4, help="Tasks to play a group of episodes on.")


def main(argv: list[str]) -> None:
    settings = Settings("check", argv, _arguments)
    data = settings.data
    count = settings.config.tasks
    require(count >= 1, "--tasks must be at least 1.")
    samples = isinstance(settings.module, PolicyGradient)
    require(
        samples or isinstance(data, ConversationDataModule),
        "SFT learns from conversations. Set --data ConversationDataModule.",
    )
    data.setup("fit")
    module = settings.loaded_module()
    environment = data.environment
    train = _training_tasks(data, count)
    dev = data.dev_tasks[:MEASURED]
    limit = module.max_new_tokens if samples else settings.config.eval.max_new_tokens or module.max_new_tokens
    problems = [] if samples else list(_conversations(module, train, limit))
    tasks = (train if samples else dev)[:count]
    before = _frozen(tasks)

    _show(f"The prompt of {tasks[0]['id']}, as the model sees it", module.chat.render(_prompt(environment, tasks[0])))
    for split, own in ({"training": train, "dev": dev} if samples else {"dev": dev}).items():
        lengths = [len(module.chat.context(_prompt(environment, task))) for task in own]
        problems += _over_limit(f"{split} prompts", [length + 1 for length in lengths], module.episode_limit)
        print(f"{len(own)} {split} prompts have {min(lengths)} to {max(lengths)} tokens.")

    size, temperature = (module.group_size, module.temperature) if isinstance(module, PolicyGradient) else (1, 0.0)
    groups = [[Episode(task, derive(data.seed, "check", i, j)) for j in range(size)] for i, task in enumerate(tasks)]
    episodes = [episode for group in groups for episode in group]
    with module.player(temperature, limit) as player:
        loop.play(environment, player, episodes)
    _show_episodes(environment, groups)

    if samples:
        problems += _signal(groups, limit)
    if _frozen(tasks) != before:
        problems.append("The environment changes its task, which a group's episodes share. Leave the task as it is.")
    problems += _chance(data, tasks, episodes)
    print()
    print(printable("\n".join(f"problem: {problem}" for problem in problems)) or "No problems found.")


def _training_tasks(data: EnvironmentDataModule, count: int) -> list[Task]:
    if data.train_pool:
        return seeded(data.seed, "check").sample(data.train_pool, min(max(count, MEASURED), len(data.train_pool)))
    steps = math.ceil(max(count, GENERATED) / data.tasks_per_step)
    return [task for step in range(steps) for task in data.train_tasks(step)]


def _prompt(environment: Environment, task: Task) -> list[dict[str, str]]:
    episode = Episode(task)
    loop.begin(environment, episode)
    return environment.view(episode.messages)


def _conversations(module: ModelModule, tasks: list[Task], reply_limit: int) -> Iterator[str]:
    traces = [module.chat.spans(task["messages"]) for task in tasks]
    decode = module.chat.tokenizer.decode
    _show(f"The first context of {tasks[0]['id']}, which has no loss", decode(list(traces[0][0].context)))
    _show("The reply that is trained on", decode(list(traces[0][0].ids)))
    lengths = [max(len(span.context) + len(span.ids) for span in trace) for trace in traces]
    yield from _over_limit("conversations", lengths, module.episode_limit)
    replies = [len(span.ids) for trace in traces for span in trace]
    if over := sum(length > reply_limit for length in replies):
        yield (
            f"{over} of {len(replies)} written replies are longer than the {reply_limit} tokens at which evaluation "
            f"cuts a reply off. Try --eval.max_new_tokens {max(replies)}."
        )


def _over_limit(name: str, needs: list[int], limit: int) -> Iterator[str]:
    if over := sum(need > limit for need in needs):
        yield (
            f"{over} of {len(needs)} {name} are over the limit of {limit} tokens. Shorten them, or raise "
            f"--model.max_episode_tokens above {max(needs)} if the model's context allows it."
        )


def _signal(groups: list[Group], limit: int) -> Iterator[str]:
    episodes = [episode for group in groups for episode in group]
    if all(map(equal_rewards, groups)):
        yield (
            f"The rewards never differ within a group ({len(groups)} tried), so there is nothing to learn from. Give "
            "partial credit or easier tasks, or raise --model.group_size or --model.temperature. --tasks tries more."
        )
    if (cut := sum(any(turn.cut_off for turn in e.turns) and not e.out_of_room for e in episodes)) > len(episodes) / 4:
        yield (
            f"{cut} of {len(episodes)} episodes have a reply that is cut off. Try --model.max_new_tokens {2 * limit} "
            "(and a higher --model.max_episode_tokens, if it is set), or ask for shorter replies."
        )
    if full := sum(episode.out_of_room and episode.num_tokens > 0 for episode in episodes):
        yield f"{full} of {len(episodes)} episodes are cut off between turns. Raise --model.max_episode_tokens."


def _chance(data: EnvironmentDataModule, tasks: list[Task], episodes: list[Episode]) -> Iterator[str]:
    """Ask the environment the same things several times."""
    environment = data.environment
    heard = [(e.task, e.replies[:n]) for e in episodes for n in range(1, min(len(e.turns) + 1, environment.max_turns))]
    questions: dict[str, Callable[[], Any]] = {
        "make_task": partial(data.train_tasks, 0),
        "start": lambda: [environment.start(task) for task in tasks],
        "respond": lambda: [environment.respond(task, replies) for task, replies in heard],
        "score": lambda: [score.reward for score in environment.score_all([replace(e) for e in episodes])],
    }
    for name, question in questions.items():
        answers = set()
        for trial in range(TRIALS):
            environment.start(tasks[trial % len(tasks)])  # shows up state that `start` leaves behind
            answers.add(_frozen(question()))
        if len(answers) > 1:
            fix = "Draw only from its rng." if name == "make_task" else "Keep no state, and put any seed in the task."
            yield f"{type(environment).__name__}.{name} is not deterministic, so runs cannot be repeated. {fix}"


def _frozen(value: Any) -> str:
    return json.dumps(value, default=str)


def _show_episodes(environment: Environment, groups: list[Group]) -> None:
    episodes = [episode for group in groups for episode in group]
    ranked = sorted(episodes, key=lambda episode: -episode.score.reward)
    for place in sorted({(len(ranked) - 1) * i // (SHOWN - 1) for i in range(SHOWN)}):  # best, middle and worst
        episode = ranked[place]
        messages = episode.messages[len(environment.start(episode.task)) - 1 :]
        title = f"{episode.task['id']}: reward {episode.score.reward:.3g}" + (", cut off" if episode.cut_off else "")
        _show(title, "\n".join(f"[{message['role']}] {message['content']}" for message in messages))
    print("\nRewards:")
    for group in groups:
        print(printable(f"  {group[0].task['id']}:"), *(f"{episode.score.reward:.3g}" for episode in group))
    print(printable("Means: " + ", ".join(f"{name} {value:.3g}" for name, value in means(episodes).items())))


def _show(title: str, text: str) -> None:
    if len(text) > SHOWN_CHARACTERS:
        half = SHOWN_CHARACTERS // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half} more characters]\n{text[-half:]}"
    print(printable(f"\n--- {title}\n{text}"), flush=True)
