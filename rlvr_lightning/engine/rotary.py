"""LongRoPE, which turns every position of a sequence by other angles once the sequence is past a certain length.

A token's probability is what the model gives for its context alone, as in `generate`. So a reply that crosses that
length is two sequences, which share no node: it has its context computed again when it gets there.
"""

from transformers import PreTrainedConfig

NEVER = 2**31


def switch_length(config: PreTrainedConfig) -> int:
    """The length of the longest sequence that has the short angles."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return parameters["original_max_position_embeddings"] if parameters.get("rope_type") == "longrope" else NEVER
