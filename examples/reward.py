import re


def bare_answer(completions, answer, **kwargs):
    """1 for the right word alone, less the more words come with it, and 0 without it."""
    rewards = []
    for reply, right in zip(completions, answer, strict=True):
        words = re.findall(r"\w+", reply.lower())
        rewards.append(1 / len(words) if right.lower() in words else 0.0)
    return rewards
