"""Log-probabilities of known replies: on the tree, and on the plain padded path that it must equal."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlvr_lightning.engine import head
from rlvr_lightning.engine.branches import Branch, Branches
from rlvr_lightning.engine.tree import Ids, Tree
from rlvr_lightning.engine.walk import hidden_states


class Span(NamedTuple):
    """A reply, which carries loss, and the context that it was written in."""

    context: Ids
    ids: Ids

    @property
    def inputs(self) -> Ids:
        return self.context + self.ids[:-1]


Trace = Sequence[Span]
"""The turns of one episode."""


def tree_log_probs(model: Any, traces: Sequence[Trace], temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies of all reply tokens, in order, each distinct token computed once."""
    spans = [span for trace in traces for span in trace]
    tree = Tree()
    # Sorted, so that neighbours in a block of attention share their ancestors.
    branches = {inputs: Branch(*tree.add(inputs)) for inputs in sorted({span.inputs for span in spans})}
    hidden = hidden_states(model, Branches(tree, list(branches.values()), model.device))

    nodes = np.concatenate([branches[span.inputs].path[len(span.context) - 1 :] for span in spans])
    used, rows = np.unique(nodes, return_inverse=True)
    order = np.argsort(rows, kind="stable")
    tokens = np.concatenate([span.ids for span in spans])
    used_, rows_, order_, tokens_ = (torch.as_tensor(x, device=model.device) for x in (used, rows, order, tokens))
    logp, entropies = head.log_probs(
        model.get_output_embeddings(), hidden[used_], rows_[order_], tokens_[order_], temperature, entropy
    )
    return logp[order_.argsort()], entropies.index_select(0, rows_)


def plain_log_probs(model: Any, traces: Sequence[Trace], temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
    """The same, from the model's own forward pass over right-padded rows."""
    sequences: list[Ids] = []
    places = []
    for trace in traces:
        for turn, span in enumerate(trace):
            if turn and _continues(span, trace[turn - 1]):
                sequences.pop()
            places += [(len(sequences), len(span.context) - 1 + i, token) for i, token in enumerate(span.ids)]
            sequences.append(span.inputs)
    ids = pad_sequence([torch.tensor(s) for s in sequences], batch_first=True, padding_value=-1).to(model.device)
    logits = model(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), use_cache=False).logits
    rows, columns, tokens = torch.tensor(places, device=model.device).T
    logp = (logits[rows, columns].float() / temperature).log_softmax(-1)
    chosen = logp.gather(1, tokens[:, None])[:, 0]
    return chosen, head.entropy_of(logp) if entropy else torch.zeros_like(chosen)


def _continues(span: Span, before: Span) -> bool:
    return span.context[: len(before.inputs)] == before.inputs


def plain_lengths(trace: Trace) -> list[int]:
    """The lengths of the rows that an episode takes on the plain path."""
    ends = [span for span, after in zip(trace, trace[1:], strict=False) if not _continues(after, span)]
    return [len(span.inputs) for span in [*ends, trace[-1]]]


def micro_batches(traces: Sequence[Trace], budget: int, on_tree: bool) -> list[tuple[list[int], int]]:
    """Cut episodes into batches of at most `budget` computed tokens: (indices, tokens). An episode is never split."""
    batches: list[tuple[list[int], int]] = []
    tree, lengths = Tree(), list[int]()

    def add(trace: Trace) -> int:
        if on_tree:
            for span in trace:
                tree.add(span.inputs)
            return len(tree)
        lengths.extend(plain_lengths(trace))
        return len(lengths) * max(lengths)

    previous = None
    for index in sorted(range(len(traces)), key=lambda i: tuple(traces[i])):
        trace = traces[index]
        tokens = batches[-1][1] if on_tree and trace == previous else add(trace)
        if batches and tokens <= max(budget, batches[-1][1]):
            batches[-1] = batches[-1][0], tokens
            batches[-1][0].append(index)
        elif batches:
            tree, lengths = Tree(), []
            batches.append(([index], add(trace)))
        else:
            batches.append(([index], tokens))
        previous = trace
    return batches
