import pytest
import torch
from tiny import make_model

from rlvr_lightning.modules.muon import MuonAndAdamW, embeddings


@pytest.mark.parametrize("name", ["gpt2", "lfm2", "sliding"])
@pytest.mark.parametrize("has_bf16", [True, False])
def test_hidden_matrices_get_torchs_muon_and_the_rest_adamw(name, has_bf16, monkeypatch):
    monkeypatch.setattr("rlvr_lightning.modules.muon.native_bf16", lambda device: has_bf16)
    ours, plain = make_model(name), make_model(name)
    ends = "wte", "wpe", "embed_tokens", "lm_head"
    hidden = {key for key, p in plain.named_parameters() if p.ndim == 2 and key.split(".")[-2] not in ends}
    matrices, rest = ([p for key, p in plain.named_parameters() if (key in hidden) == side] for side in (True, False))
    optimizers = [
        MuonAndAdamW(list(ours.parameters()), embeddings(ours), lr=0.01, momentum=0.8),
        torch.optim.Muon(matrices, lr=0.01, momentum=0.8, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, weight_decay=0, fused=True),
    ]
    for rate in 0.01, 0.003:
        for one, other in zip(ours.parameters(), plain.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
    for one, other, start in zip(ours.parameters(), plain.parameters(), make_model(name).parameters(), strict=True):
        assert (one - other).norm() <= (0 if has_bf16 else 0.05) * (other - start).norm()  # torch's own rounding
        assert not one.equal(start)
