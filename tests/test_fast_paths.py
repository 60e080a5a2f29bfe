"""Joined and packed layers, the lean adapter and fixed-shape decoding, each against its plain twin."""

import random

import pytest
import torch
from test_engine import DEVICES, forest, ids, policy_of, sample
from tiny import make_model, relative_gap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlvr_lightning.engine import fixed, linear
from rlvr_lightning.engine.loading import add_lora
from rlvr_lightning.engine.policy import Policy
from rlvr_lightning.engine.sampling import Request
from rlvr_lightning.engine.scoring import Span

REQUESTS = [Request(ids(random.Random(seed % 3), 4 + seed % 3), 5 + 3 * seed, seed) for seed in range(8)]


def adapted(name, targets, device="cpu"):
    model = make_model(name)
    model = add_lora(model, 2, 3.0, targets) if targets != "none" else model
    for key, parameter in model.named_parameters():
        if "lora_B" in key or key.endswith("bias"):  # they start as zeros
            torch.nn.init.normal_(parameter, std=0.2)
    policy = Policy(model).to(device)
    policy.use_tree()
    assert policy.on_tree
    return policy


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen2", "lfm2"])
@pytest.mark.parametrize("targets", ["none", None, ["v_proj"]])
@pytest.mark.parametrize("limit", ["PACK_FROM", "COPY_UP_TO"])
def test_ready_layers_sample_as_the_models_own(name, targets, limit, device, monkeypatch):
    monkeypatch.setattr(linear, limit, 0)  # pack every layer, or treat the model as a large one
    policy = adapted(name, targets, device)
    for _ in range(2):
        for ours, plain in zip(sample(policy, REQUESTS, 1.0), sample(policy, REQUESTS, 1.0, False), strict=True):
            assert ours.ids == plain.ids and ours.logprobs == pytest.approx(plain.logprobs, abs=2e-4)
        for parameter in policy.parameters():  # no copy of the weights may outlive its sampler
            parameter.data.mul_(0.9)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("targets", ["none", None])
def test_bf16_samples_score_as_sampled(targets, device, monkeypatch):
    monkeypatch.setattr(linear, "PACK_FROM", 0)
    policy = adapted("qwen2", targets, device)
    with torch.autocast(device, torch.bfloat16):
        samples = sample(policy, REQUESTS, 1.0)
    policy.on_tree = False
    logp = policy([[Span(r.context, tuple(s.ids))] for r, s in zip(REQUESTS, samples, strict=True)])[0]
    assert 0 < (logp - logp.new_tensor([x for s in samples for x in s.logprobs])).abs().mean() < 0.05


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen2", "lfm2", "gpt2"])
def test_the_lean_adapter_has_pefts_gradient(name, device):
    policy, found = adapted(name, None, device), []
    for policy.on_tree in True, False:
        policy.zero_grad()
        policy(forest())[0].sum().backward()
        found.append({key: p.grad for key, p in policy.named_parameters() if p.requires_grad})
    assert relative_gap(*found) < 1e-5


class Tape(TorchDispatchMode):
    """Records operations with their very tensors, and replays them with no Python in between, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert all(torch.is_tensor(leaf) for leaf in tree_leaves(result)), f"{function} tells the host a value"
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        for function, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize("name", ["qwen2", "gpt2", "lfm2", "sliding"])
def test_one_recorded_step_decodes_all_later_positions(name, monkeypatch):
    policy, step, steps, tape = policy_of(name, fixed_shapes=True), fixed.Decoder.step, [], Tape()

    def replaying(decoder):
        steps.append(decoder)
        if len(steps) == 1:  # it allocates
            step(decoder)
        elif len(steps) == 2:
            with tape:
                step(decoder)
        else:
            tape.replay()

    expected = sample(policy, REQUESTS, 1.0, stop_ids=())
    monkeypatch.setattr(fixed.Decoder, "step", replaying)
    assert sample(policy, REQUESTS, 1.0, stop_ids=()) == expected and len(steps) == 25


def test_fixed_decoding_ends_soon_after_the_last_reply_and_stays_within_the_positions():
    policy = policy_of("gpt2", fixed_shapes=True, max_position_embeddings=40)
    requests = [Request((5,) * 38, 2, 0), Request((6,), 39, 1)]
    assert [len(each.ids) for each in sample(policy, requests, 1.0, stop_ids=())] == [2, 39]
    with policy.sampler(range(330), 1.0, 8, False) as sampler:
        assert len(sampler.sample(requests[1:])[0].ids) == 1
    assert sampler.computed == fixed.CHECK_EVERY


def test_fixed_decoding_that_fails_the_probe_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(fixed.FixedLanes, "recall", lambda self, layer, x, taps: x[:, None].expand(-1, taps, -1))
    policy = Policy(make_model("lfm2"))
    policy.use_tree(fixed_shapes=True)
    assert policy.on_tree and policy.tree_sampler is not fixed.FixedSampler and "fixed shapes" in caplog.text
