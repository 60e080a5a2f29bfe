"""The step that every policy-gradient algorithm takes."""

import math
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlvr_lightning.engine.reference import Reference
from rlvr_lightning.engine.scoring import Span, plain_lengths
from rlvr_lightning.environments import Episode, Task
from rlvr_lightning.errors import log, require
from rlvr_lightning.modules.learner import Learner
from rlvr_lightning.modules.strategy import from_all_ranks
from rlvr_lightning.modules.tokens import MicroBatch, Tokens, k3
from rlvr_lightning.rollout.metrics import means
from rlvr_lightning.seeds import derive

Group = list[Episode]


def equal_rewards(group: Group) -> bool:
    return len({episode.score.reward for episode in group}) == 1


class PolicyGradient(Learner):
    """REINFORCE with the group's mean as baseline. An algorithm overrides `advantages`, `token_loss` or `weights`.

    Args:
        group_size: Episodes for each task.
        temperature: Of sampling, and of the log-probabilities that are trained.
        beta: The weight of the KL term against the starting model. At 0 no reference is kept.
        entropy_bonus: The weight of the policy's exact entropy at each reply token.
        updates_per_step: Optimizer updates on each batch of groups.
    """

    def __init__(
        self,
        model_name_or_path: str,
        group_size: int = 8,
        temperature: float = 1.0,
        beta: float = 0.0,
        entropy_bonus: float = 0.0,
        updates_per_step: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name_or_path, **kwargs)
        require(group_size >= 2, "A group needs episodes to compare. Set --model.group_size to 2 or more.")
        require(0 < temperature < math.inf, "Training has to explore. Set --model.temperature above 0.")
        require(beta >= 0 and entropy_bonus >= 0, "--model.beta and --model.entropy_bonus must be 0 or more.")
        require(updates_per_step >= 1, "--model.updates_per_step must be at least 1.")
        self.group_size = group_size
        self.temperature = temperature
        self.updates_per_step = updates_per_step
        self.beta = beta
        self.entropy_bonus = entropy_bonus
        self.reference: Reference | None = None
        self._sums: dict[str, float] = defaultdict(float)
        self._draws: list[list[Group]] = []  # all that the current step has sampled
        self._told_of_limit = False

    def training_step(self, tasks: list[Task]) -> dict[str, Any]:
        groups = self.sample_groups(tasks)
        advantages = [self._advantages_or_zeros(self.rewards(group)) for group in groups]
        batches = self._micro_batches(groups, advantages)
        if self.reference:
            with self.timed("reference"), self.reference.swapped_in():
                for batch in batches:
                    batch.reference_logp = batch.rows(self.policy(batch.episodes, self.temperature)[0])
        for update in range(1, self.updates_per_step + 1):
            self.update(batches, self._loss, last=update == self.updates_per_step)
        self._measure(self._draws or [groups])
        return self.finish(groups=groups, advantages=[each.tolist() for each in advantages])

    # What makes an algorithm.

    def sample_groups(self, tasks: list[Task], draw: int = 0) -> list[Group]:
        """A scored group for each task, the same on every rank. A step that samples again counts `draw` up."""
        size = self.group_size
        seed = (self.data.seed, self.global_step, draw)
        episodes = [Episode(task, derive(*seed, i, j)) for i, task in enumerate(tasks) for j in range(size)]
        with self.timed("sample"):
            episodes = self.play(self.data.environment, episodes, self.temperature)
        self._sums["sampled"] += self.tokens_computed
        groups = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        self._draws.append(list(groups))
        self.data.observe(groups)
        return groups

    def rewards(self, group: Group) -> Tensor:
        """[group size]"""
        return torch.tensor([episode.score.reward for episode in group], dtype=torch.float64)

    def advantages(self, rewards: Tensor) -> Tensor:
        """[group size] -> [group size]. A group with equal rewards gets zeros and does not come here."""
        return rewards - rewards.mean()

    def token_loss(self, tokens: Tokens) -> Tensor:
        """[episodes, tokens]. It must be 0 where the advantage is, since such episodes are not computed."""
        return -tokens.advantage * tokens.logp

    def weights(self, episodes: list[Episode]) -> list[float]:
        """What each episode's summed token loss is multiplied by, given all of the step's episodes."""
        return [1 / max(1, sum(episode.num_tokens for episode in episodes))] * len(episodes)

    def clipped(self, tokens: Tokens) -> Tensor:
        """[episodes, tokens]: where the loss's clip is at work. It is only logged."""
        return torch.zeros_like(tokens.mask)

    # The rest is common to all.

    def needs_starting_weights(self) -> bool:
        return self.beta > 0 and self._trainer is not None and self.trainer.state.fn == "fit"

    def configure_model(self) -> None:
        super().configure_model()
        if self.needs_starting_weights() and self.reference is None:
            self.reference = Reference(self.policy)

    def on_fit_start(self) -> None:
        environment = self.data.environment
        tasks = self.data.train_pool or self.data.train_tasks(0)
        require(
            any(len(self.chat.context(environment.view(environment.start(t)))) < self.episode_limit for t in tasks),
            f"Every training prompt fills the limit of {self.episode_limit} tokens. Raise --model.max_episode_tokens.",
        )

    def _advantages_or_zeros(self, rewards: Tensor) -> Tensor:
        # Exact zeros: the mean of equal numbers can differ from them by a rounding error.
        return torch.zeros_like(rewards) if rewards.min() == rewards.max() else self.advantages(rewards)

    def _micro_batches(self, groups: list[Group], advantages: list[Tensor]) -> list[MicroBatch]:
        episodes = [episode for group in groups for episode in group]
        every = zip(episodes, torch.cat(advantages).tolist(), self.weights(episodes), strict=True)
        # The weights count all episodes; only then are those that add nothing to the gradient left out.
        kept = [(e, a, w) for e, a, w in every if e.num_tokens and w and (a or self.beta or self.entropy_bonus)]
        traces = [_trace(episode) for episode, _, _ in kept]
        batches = []
        for batch in self.split_into_micro_batches(traces):
            own, advantage, weight = zip(*(kept[index] for index in batch.indices), strict=True)
            sampled = [torch.tensor([x for turn in episode.turns for x in turn.logprobs]) for episode in own]
            mask = pad_sequence([torch.ones_like(row, dtype=torch.bool) for row in sampled], batch_first=True)
            tensors = torch.tensor(advantage)[:, None], torch.tensor(weight)[:, None], mask, pad_sequence(sampled, True)
            batches.append(MicroBatch(batch, *(x.to(self.device) for x in tensors)))
        return batches

    def _loss(self, batch: MicroBatch) -> Tensor:
        logp, entropy = map(batch.rows, self.policy(batch.episodes, self.temperature, self.entropy_bonus > 0))
        if batch.old_logp is None:
            batch.old_logp = logp.detach()
        tokens = Tokens(logp, batch.old_logp, batch.advantage, batch.mask)
        loss = self.token_loss(tokens) - self.entropy_bonus * entropy
        seen = {"clip_share": self.clipped(tokens), "logprob_gap": (batch.old_logp - batch.sampled_logp).abs()}
        if batch.reference_logp is not None:
            seen["kl"] = k3(logp, batch.reference_logp)
            loss = loss + self.beta * seen["kl"]
        for name, values in {**seen, "count": batch.mask}.items():
            self._sums[name] += (values.detach() * batch.mask).sum().item()
        return (loss * batch.mask * batch.weight).sum()

    def _measure(self, draws: list[list[Group]]) -> None:
        """Scores are the first draw's, before any filter or refill could bias them. Costs are those of all draws."""
        sums: Counter[str] = Counter()
        for each in from_all_ranks(self._sums):
            sums.update(each)
        self._sums = defaultdict(float)
        self._draws = []
        groups = draws[0]
        episodes = [episode for group in groups for episode in group]
        played = [episode for episode in episodes if episode.num_tokens]
        total = sum(sum(plain_lengths(_trace(e))) for draw in draws for group in draw for e in group if e.num_tokens)
        self.metrics.update(means(episodes))
        self.metrics.update({name: sums[name] / max(1, sums["count"]) for name in ("kl", "clip_share", "logprob_gap")})
        self.metrics.update(
            {
                "entropy": sum(t.entropy for e in played for t in e.turns) / max(1, sum(e.num_tokens for e in played)),
                "equal_groups": sum(map(equal_rewards, groups)) / len(groups),
                "draws": len(draws),
                "over_limit": len(episodes) - len(played),
                "tokens/in_episodes": total,
                "tokens/sampled": sums["sampled"],
                "tokens/saved": 1 - (sums["sampled"] + self.metrics["tokens/trained"]) / max(1, 2 * total),
            }
        )
        if len(played) < len(episodes) and not self._told_of_limit:
            self._told_of_limit = True
            log.warning(
                f"Some prompts fill the limit of {self.episode_limit} tokens and are not trained on (train/over_limit "
                "counts their episodes). Raise --model.max_episode_tokens to keep them."
            )


def _trace(episode: Episode) -> list[Span]:
    return [Span(turn.context, turn.ids) for turn in episode.turns]
