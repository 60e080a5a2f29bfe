"""The trained weights, as files that vLLM reads."""

import hashlib
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from rlvr_lightning.engine.linear import ADAPTER, compute_dtype
from rlvr_lightning.files import replacing


def has_adapter(model: PreTrainedModel) -> bool:
    return hasattr(model, "peft_config")


def label_of(model: PreTrainedModel) -> str:
    """It follows from the weights, so neither another run nor an earlier attempt can leave a false one on a server."""
    trained = [weight.detach() for weight in model.parameters() if weight.requires_grad]
    # A sum of the bits, by rows: it is exact on any device, and tells an update that moves two weights apart.
    sums = [torch.atleast_2d(weight).view(torch.int32).sum(-1, dtype=torch.int32).flatten() for weight in trained]
    return "rlvr-" + hashlib.sha256(torch.cat(sums).cpu().numpy().tobytes()).hexdigest()[:16]


def save(model: PreTrainedModel, folder: Path) -> None:
    """In the run's working precision. Not through `state_dict`, in which FSDP would shard the weights again."""
    with replacing(folder) as draft:
        draft.mkdir()
        if has_adapter(model):
            model.peft_config[ADAPTER].save_pretrained(draft)
            save_file(_adapter_tensors(model), draft / "adapter_model.safetensors")
        else:
            save_file(_model_tensors(model), draft / "model.safetensors")


def _adapter_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {f"base_model.model.{name.replace(f'.{ADAPTER}', '')}": _stored(weight) for name, weight in trained.items()}


def _model_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    tensors = {name: _stored(weight) for name, weight in model.named_parameters()}
    for name, buffer in model.named_buffers():
        owner, _, own_name = name.rpartition(".")
        if own_name not in model.get_submodule(owner)._non_persistent_buffers_set:
            tensors[name] = buffer.cpu()
    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, tensors).items()}


def _stored(weight: Tensor) -> Tensor:
    return weight.detach().to(compute_dtype(weight)).cpu()
