import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from tiny import make_model, relative_gap

from rlvr_lightning.engine import fixed, head, tree_sampler, walk
from rlvr_lightning.engine.policy import Policy
from rlvr_lightning.engine.sampling import Request
from rlvr_lightning.engine.scoring import Span, micro_batches

ON_TREE = ["qwen2", "gpt2", "lfm2", "sliding"]
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif("not torch.cuda.is_available()")])]


either_decoding = pytest.mark.parametrize("fixed_shapes", [False, True])


def policy_of(name, device="cpu", fixed_shapes=False, **changes):
    policy = Policy(make_model(name, **changes)).to(device)
    policy.use_tree(fixed_shapes)
    assert policy.on_tree and (policy.tree_sampler is fixed.FixedSampler) == fixed_shapes
    return policy


def ids(rng, count, below=330):
    return tuple(rng.randrange(below) for _ in range(count))


def forest(seed=0):
    """Episodes of several turns that share beginnings, repeat, and have more than one root."""
    rng, traces = random.Random(seed), []
    trunk = ids(rng, 40)
    for prompt in [trunk + ids(rng, 150), trunk + ids(rng, 3), trunk, ids(rng, 1)]:
        for _ in range(4):
            context, trace = prompt, []
            for _ in range(rng.randint(1, 3)):
                trace.append(Span(context, ids(rng, rng.randint(1, 9), below=3)))
                context = rng.choice([context + trace[-1].ids, prompt]) + ids(rng, 2, below=3)
            traces.append(trace)
    return traces + traces[:2]


def gradients(policy, traces, on_tree):
    policy.on_tree = on_tree
    policy.zero_grad()
    logp, entropy = policy(traces, 0.7, True)
    (logp * torch.linspace(-1, 2, len(logp), device=logp.device) + 0.3 * entropy).sum().backward()
    return logp.detach(), {name: p.grad.clone() for name, p in policy.named_parameters()}


def sample(policy, requests, temperature, on_tree=True, stop_ids=(2,), max_rows=512):
    policy.on_tree = on_tree
    with policy.sampler(stop_ids, temperature, max_rows, False) as sampler:
        return sampler.sample(requests)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ON_TREE)
def test_tree_gradients_equal_plain_ones(name, device, monkeypatch):
    monkeypatch.setattr(head, "CHUNK", 330 * 7)
    policy = policy_of(name, device)
    (tree_logp, tree), (plain_logp, plain) = (gradients(policy, forest(), on_tree) for on_tree in (True, False))
    torch.testing.assert_close(tree_logp, plain_logp, atol=1e-4, rtol=0)
    assert relative_gap(tree, plain) < 1e-5


def test_biases_in_the_head_and_the_convolution():
    policy = Policy(make_model("lfm2", conv_bias=True))
    policy.model.lm_head.bias = torch.nn.Parameter(torch.zeros(330))
    for name, parameter in policy.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    policy.use_tree()
    assert policy.on_tree
    assert relative_gap(gradients(policy, forest(), True)[1], gradients(policy, forest(), False)[1]) < 1e-5


tokens = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)
LFM2 = policy_of("lfm2")


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.builds(Span, tokens, tokens), min_size=1, max_size=3), min_size=1, max_size=6))
def test_any_forest_scores_as_on_the_plain_path(traces):
    torch.testing.assert_close(*(gradients(LFM2, traces, on_tree)[0] for on_tree in (True, False)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ON_TREE)
@either_decoding
def test_greedy_equals_generate_whatever_the_neighbours(name, device, fixed_shapes, monkeypatch):
    monkeypatch.setattr(tree_sampler, "PREFILL_TOKENS", 50)
    policy, rng = policy_of(name, device, fixed_shapes), random.Random(1)
    trunk = ids(rng, 9)
    contexts = [trunk, trunk + ids(rng, 140), trunk + ids(rng, 2), trunk[:4]]
    for context, reply in zip(contexts, sample(policy, [Request(c, 40, 0) for c in contexts], 0), strict=True):
        prompt = torch.tensor([context], device=device)
        alone = policy.model.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=40
        )
        assert reply.ids == alone[0, len(context) :].tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ON_TREE)
@either_decoding
def test_samples_equal_the_plain_samplers_and_score_as_sampled(name, device, fixed_shapes):
    policy, rng = policy_of(name, device, fixed_shapes), random.Random(2)
    contexts = [ids(rng, 5), ids(rng, 11), ids(rng, 1)]
    requests = [Request(contexts[seed % 3], rng.randint(1, 40), seed) for seed in range(24)]
    stops = range(2, 20)
    samples = sample(policy, requests, 0.5, stop_ids=stops)
    for other in sample(policy, requests, 0.5, False, stops), sample(policy, requests, 0.5, True, stops, max_rows=5):
        assert [s.ids for s in samples] == [s.ids for s in other]
    assert len({s.ids[-1] for s in samples} & set(stops)) > 1
    assert not any(set(s.ids[:-1]) & set(stops) for s in samples)
    logp, entropy = policy([[Span(r.context, tuple(s.ids))] for r, s in zip(requests, samples, strict=True)], 0.5, True)
    assert [x for s in samples for x in s.logprobs] == pytest.approx(logp.tolist(), abs=2e-4)
    assert sum(s.entropy for s in samples) == pytest.approx(entropy.sum().item(), rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ON_TREE)
@either_decoding
def test_the_cache_lives_across_turns(name, device, fixed_shapes):
    policy = policy_of(name, device, fixed_shapes)
    with policy.sampler((), 1.0, 512, keep=True) as sampler:
        first = sampler.sample([Request((5, 6, 7), 6, seed) for seed in range(4)])
        before = sampler.computed
        requests = [Request((5, 6, 7, *s.ids, 8, 9), 1, seed) for seed, s in enumerate(first)]
        sampler.sample(requests)
        assert sampler.computed - before == 4 * 3
        longer = [request._replace(limit=5) for request in requests]
        cached = sampler.sample(longer)
    for ours, fresh in zip(cached, sample(policy, longer, 1.0, stop_ids=()), strict=True):
        assert ours.ids == fresh.ids
        assert ours.logprobs == pytest.approx(fresh.logprobs, abs=1e-4)


def test_equal_replies_are_computed_once():
    with policy_of("qwen2").sampler((), 0, 512, False) as sampler:
        sampler.sample([Request((5, 6, 7), 4, seed) for seed in range(50)])
    assert sampler.computed == 3 + 3


@pytest.mark.parametrize("on_tree", [True, False])
def test_frequencies_follow_the_softmax_whatever_the_generation_config(on_tree):
    policy = policy_of("qwen2", vocab_size=6, initializer_range=0.1, tie_word_embeddings=False)
    policy.model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    count, pairs = 4000, [(a, b) for a in range(5) for b in range(6)]
    with torch.no_grad():
        logp = (policy.model(torch.tensor([[1, 4, a] for a in range(6)])).logits.double() / 1.3).log_softmax(-1)
    expected = [count * (logp[a, 1, a] + logp[a, 2, b]).exp().item() for a, b in pairs]
    drawn = [tuple(s.ids) for s in sample(policy, [Request((1, 4), 2, i) for i in range(count)], 1.3, on_tree, (5,))]
    observed = [drawn.count(outcome) for outcome in [*pairs, (5,)]]
    assert chisquare(observed, [*expected, count - sum(expected)]).pvalue > 0.01


def test_another_architecture_takes_the_plain_path(caplog):
    policy = Policy(make_model("bloom"))
    policy.use_tree()
    assert not policy.on_tree and "plain path" in caplog.text
    (reply,) = sample(policy, [Request((5, 6), 5, 0)], 1.0, False)
    assert policy([[Span((5, 6), tuple(reply.ids))]])[0].tolist() == pytest.approx(reply.logprobs, abs=1e-4)


def test_the_probe_catches_a_convolution_that_reads_its_neighbours(monkeypatch, caplog):
    monkeypatch.setattr(walk, "prepare", lambda model: None)
    policy = Policy(make_model("lfm2"))
    policy.use_tree()
    assert not policy.on_tree and "differ by" in caplog.text


def saved_sizes(policy, traces):
    sizes, weights = [], {p.data_ptr() for p in policy.parameters()}
    note = lambda x: (x.data_ptr() in weights or sizes.append(x.numel()), x)[1]  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        policy(traces, 1.0, True)
    return sizes


@pytest.mark.parametrize("name", ["qwen2", "lfm2"])
def test_activation_checkpointing_saves_less_and_changes_nothing(name):
    policy, request = policy_of(name), [Request((5, 6), 8, 0)]
    before = gradients(policy, forest(), True)[1], sum(saved_sizes(policy, forest())), sample(policy, request, 1.0)
    assert walk.checkpoint_layers(policy.model) >= 2
    assert sum(saved_sizes(policy, forest())) < before[1] / 3
    assert sample(policy, request, 1.0) == before[2]
    for on_tree in True, False:
        assert relative_gap(gradients(policy, forest(), on_tree)[1], before[0]) < 1e-5


def test_no_logits_are_kept_for_backward():
    assert max(saved_sizes(policy_of("qwen2", vocab_size=150_000), forest())) < 150_000


def test_attention_grows_linearly_with_the_tree():
    policy, rng = policy_of("qwen2"), random.Random(0)
    small, large = ([[Span(ids(rng, 30), ids(rng, 30))] for _ in range(count)] for count in (20, 80))
    assert sum(saved_sizes(policy, large)) < 4.4 * sum(saved_sizes(policy, small))


@pytest.mark.parametrize("on_tree", [True, False])
def test_micro_batches_hold_each_episode_once_within_the_budget(on_tree):
    traces = forest()
    batches = micro_batches(traces, 100, on_tree)
    assert sorted(index for indices, _ in batches for index in indices) == list(range(len(traces)))
    for indices, size in batches:
        alone = max(micro_batches([traces[index]], 1, on_tree)[0][1] for index in indices)
        assert size <= max(100, alone) or on_tree and size == micro_batches([traces[indices[0]]], 1, True)[0][1]
    assert 1 < len(batches) < len(traces)
