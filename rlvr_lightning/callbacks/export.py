"""From a checkpoint to a Hugging Face folder."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from rlvr_lightning.callbacks.card import card
from rlvr_lightning.checkpoints import KEY
from rlvr_lightning.engine import blueprint
from rlvr_lightning.engine.loading import load_model, load_tokenizer
from rlvr_lightning.errors import require
from rlvr_lightning.files import replacing


def export(checkpoint: dict[str, Any], folder: Path, adapter: bool = False, repo_id: str | None = None) -> None:
    """Write the whole model in fp32, or with `adapter` the peft adapter alone, with the tokenizer and a card.

    It works from the checkpoint and never from a live model, so merging is in fp32 on the unquantised base.
    """
    record = checkpoint[KEY]
    plan, trust = record["blueprint"], record["trust_remote_code"]
    weights = {name.removeprefix("policy.model."): tensor for name, tensor in checkpoint["state_dict"].items()}
    adapted = blueprint.ADAPTER in plan
    require(adapted or not adapter, "This run trained all weights, so it has no adapter. Export the whole model.")
    model = load_model(record["base"], trust_remote_code=trust) if adapted or trust else blueprint.empty_model(plan)
    if adapted:
        model = blueprint.empty_adapter(plan, model)
    blueprint.load_trained(model, weights)
    tokenizer = load_tokenizer(record["base"], True) if trust else blueprint.tokenizer_of(plan)
    if adapter:
        model.peft_config["default"].base_model_name_or_path = record["base"]
    else:
        model = model.merge_and_unload() if adapted else model
        # The scores are those of plain greedy decoding, so the base model's penalties and top-k must go.
        stop_ids = record["stop_ids"]
        pad = stop_ids[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        model.generation_config = GenerationConfig(
            eos_token_id=stop_ids, pad_token_id=pad, bos_token_id=tokenizer.bos_token_id
        )
    with replacing(folder) as draft:
        model.save_pretrained(draft, **({"save_embedding_layers": False} if adapter else {}))
        tokenizer.save_pretrained(draft)
        (draft / "README.md").write_text(card(checkpoint, adapter, repo_id), encoding="utf-8")
