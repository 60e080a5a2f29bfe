"""The step that every policy-gradient algorithm takes."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from rlvr_lightning.arguments import inherited
from rlvr_lightning.engine.reference import Reference
from rlvr_lightning.environments import Episode, Task
from rlvr_lightning.environments.base import has_worlds
from rlvr_lightning.environments.failures import EpisodeError
from rlvr_lightning.environments.prompt import Prompts
from rlvr_lightning.errors import RunStopped, UserError, log, require
from rlvr_lightning.modules.learner import Learner
from rlvr_lightning.modules.step import Credit, CreditedEpisode, Group, Rollout, Update, episodes_of, trace_of
from rlvr_lightning.modules.step import equal_rewards as equal_rewards
from rlvr_lightning.modules.strategy import from_all_ranks
from rlvr_lightning.modules.tokens import MicroBatch, Tokens, k3, token_means
from rlvr_lightning.rollout.loop import first_prompt
from rlvr_lightning.seeds import derive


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
        *,  # those of Learner
        learning_rate: float = 1e-5,
        warmup_steps: int = 0,
        schedule: Literal["constant", "linear", "cosine"] = "constant",
        decay_steps: int = 0,
        final_rate_share: float = 0.1,
        optimizer: str = "torch.optim.AdamW",
        optimizer_args: dict[str, Any] | None = None,
        max_grad_norm: float | None = 1.0,
        micro_batch_tokens: int | None = None,
        max_new_tokens: int = 256,
        max_episode_tokens: int | None = None,
        lora_rank: int = 0,
        lora_alpha: float = 32.0,
        lora_targets: list[str] | str | None = None,
        adapter: str | None = None,
        quantization: Literal["nf4", "int8"] | None = None,
        activation_checkpointing: bool = False,
        sample_batch_size: int = 512,
        token_tree: bool = True,
        trust_remote_code: bool = False,
        sampler: str = "tree",
        cache_gib: float | None = None,
        compile_decoding: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(**inherited(Learner, locals()))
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
        self._rollout: Rollout | None = None  # the one under way, which `sample_groups` adds its draws to
        self._told_of_limit = False

    def training_step(self, tasks: list[Task], batch_idx: int = 0) -> dict[str, Any]:
        """Sample, credit, update, log. Callbacks get the step's `metrics`, `groups` and `advantages`."""
        rollout = self.roll_out(tasks)
        credit = self.assign_credit(rollout)
        update = self.update_policy(credit)
        return self.log_step(
            rollout.metrics(update.tokens_trained) | update.metrics(),
            groups=rollout.groups,
            advantages=[advantages.tolist() for advantages in credit.advantages],
        )

    def roll_out(self, tasks: list[Task]) -> Rollout:
        """Sample and score the step's groups."""
        rollout = self._rollout = Rollout()
        rollout.groups = self.sample_groups(tasks)
        self._rollout = None
        if rollout.over_limit and not self._told_of_limit:
            self._told_of_limit = True
            log.warning(
                f"Some prompts fill the limit of {self.episode_limit} tokens and are not trained on (train/over_limit "
                "counts their episodes). Raise --model.max_episode_tokens to keep them."
            )
        return rollout

    def assign_credit(self, rollout: Rollout) -> Credit:
        """Give each episode its advantage and its weight in the loss."""
        advantages = [self._group_advantages(group) for group in rollout.groups]
        episodes = episodes_of(rollout.groups)
        # The weights count all episodes. Only then are those left out that add nothing to the gradient.
        weights = self.weights(episodes)
        credited = [
            CreditedEpisode(episode, advantage, weight)
            for episode, advantage, weight in zip(episodes, torch.cat(advantages).tolist(), weights, strict=True)
        ]
        return Credit(advantages, trained=[each for each in credited if self._adds_to_gradient(each)])

    def update_policy(self, credit: Credit) -> Update:
        """Take `updates_per_step` optimizer steps on the credited episodes."""
        cut = self.split_into_micro_batches([trace_of(each.episode) for each in credit.trained])
        batches = [MicroBatch.of(batch, credit.trained, self.device) for batch in cut]
        if self.reference:
            with self.timed("reference"), self.reference.swapped_in():
                for batch in batches:
                    logp, _ = self.policy(batch.episodes, self.temperature)
                    batch.reference_logp = batch.rows(logp)
        steps = [
            self.optimize(batches, self._loss, last=number == self.updates_per_step)
            for number in range(1, self.updates_per_step + 1)
        ]
        return Update(steps, self.count_tokens(cut), token_means(batches))

    def _loss(self, batch: MicroBatch) -> Tensor:
        logp, entropy = self.policy(batch.episodes, self.temperature, entropy=self.entropy_bonus > 0)
        logp = batch.rows(logp)
        if batch.old_logp is None:  # the step's first update
            batch.old_logp = logp.detach()
        tokens = Tokens(logp, batch.old_logp, batch.advantage, batch.mask)
        loss = self.token_loss(tokens) - self.entropy_bonus * batch.rows(entropy)
        measures = {"clip_share": self.clipped(tokens), "logprob_gap": (batch.old_logp - batch.sampled_logp).abs()}
        if batch.reference_logp is not None:
            measures["kl"] = k3(logp, batch.reference_logp)
            loss = loss + self.beta * measures["kl"]
        batch.measure(**measures)
        return (loss * batch.mask * batch.weight).sum()

    def _group_advantages(self, group: Group) -> Tensor:
        rewards = self.rewards(group)
        if rewards.min() == rewards.max():
            return torch.zeros_like(rewards)  # exactly: the mean of equal numbers can differ from them by rounding
        return self.advantages(rewards)

    def _adds_to_gradient(self, credited: CreditedEpisode) -> bool:
        has_loss = credited.advantage or self.beta or self.entropy_bonus
        return bool(has_loss and credited.weight and credited.episode.num_tokens)

    # What makes an algorithm.

    def sample_groups(self, tasks: list[Task], draw: int = 0) -> list[Group]:
        """A scored group for each task, the same on every rank. A step that samples again counts `draw` up.

        Episodes on which the environment has failed are left out, so a group may be short, or missing.
        """
        size = self.group_size
        episodes = [
            Episode(task, seed=derive(self.data.seed, self.global_step, draw, place, sample))
            for place, task in enumerate(tasks)
            for sample in range(size)
        ]
        with self.timed("sample"):
            episodes = self.play(self.data.environment, episodes, self.temperature)
        groups = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        self.failures.check_step(groups, self.data.limits.max_failed_share)
        failed = sum(bool(episode.error) for episode in episodes)
        groups = [kept for group in groups if (kept := [episode for episode in group if not episode.error])]
        if not groups:
            raise RunStopped(f"All of a step's episodes failed. {episodes[0].error}")
        if self._rollout is not None:
            self._rollout.failed += failed
            self._rollout.draws.append(list(groups))
            self._rollout.tokens_computed += sum(from_all_ranks(self.tokens_computed))
        self.data.observe(groups)
        return groups

    def rewards(self, group: Group) -> Tensor:
        """[group size]: what each episode earned. Override it to shape rewards."""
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

    # Setting up.

    def needs_starting_weights(self) -> bool:
        return self.beta > 0 and self.is_fitting

    def configure_model(self) -> None:
        super().configure_model()
        if self.needs_starting_weights() and self.reference is None:
            self.reference = Reference(self.policy)

    def on_fit_start(self) -> None:
        environment = self.data.environment
        tasks = self.data.train_pool or self.data.train_tasks(0)
        for task in tasks if isinstance(environment, Prompts) else ():
            try:
                self.chat.already_rendered(environment.start(task))
            except UserError as error:
                raise UserError(f"Task {task['id']}: {error}") from error
        require(
            any(map(self._may_have_room, tasks)),
            f"Every training prompt fills the limit of {self.episode_limit} tokens. Raise --model.max_episode_tokens.",
        )

    def _may_have_room(self, task: Task) -> bool:
        environment = self.data.environment
        if has_worlds(type(environment.part_for(task))):  # one would have to be opened for its prompt
            return True
        try:
            return len(self.chat.context(first_prompt(environment, task, self.data.limits))) < self.episode_limit
        except EpisodeError:  # the run itself will report it
            return True
