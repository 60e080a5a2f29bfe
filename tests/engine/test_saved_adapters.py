"""Adapters and bases as people save them give what peft and transformers give."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from small_runs import recipe
from tiny import make_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from rlvr_lightning.workflows import load
from rlvr_lightning.workflows.restoring import load_weights

pytestmark = pytest.mark.slow
OWN_TEMPLATE = "{% for m in messages %}<plum>{{ m.content }}<|im_end|>{% endfor %}<pear>"


def save_adapter(base, tokens=(), **options):
    tokenizer = make_tokenizer(OWN_TEMPLATE)
    model = AutoModelForCausalLM.from_pretrained(base)
    if tokens:
        tokenizer.add_tokens([f"<filler{n}>" for n in range(330 - len(tokenizer))] + list(tokens))
        model.resize_token_embeddings(len(tokenizer))
    adapted = get_peft_model(
        model, LoraConfig(r=2, init_lora_weights=False, **{"target_modules": "all-linear"} | options)
    )
    adapted.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    return adapted.eval(), tokenizer


def logits(model, tokenizer):
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "hello"}], return_tensors="pt")["input_ids"]
    with torch.no_grad():
        return model(input_ids=ids).logits


def ours(checkpoint):
    module, _ = load(ckpt_path=checkpoint, trust_checkpoint=True)
    load_weights(module)
    return logits(module.policy.model, module.chat.tokenizer)


@pytest.mark.parametrize(
    ("name", "tokens", "options"),
    [
        ("qwen2", (), {}),
        ("qwen2", ("<plum>", "<pear>"), {}),
        ("llama3", ("<plum>", "<pear>"), {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama3", ("<plum>", "<pear>"), {"trainable_token_indices": [330, 331]}),
    ],
)
def test_an_adapter_keeps_its_tokens_and_template_through_a_run(cli, model_folder, name, tokens, options):
    expected = logits(*save_adapter(model_folder(name), tokens, **options))
    code, _, err = cli(
        "fit",
        *recipe(model_folder(name), adapter="adapter", learning_rate=0),
        "--trainer.max_steps",
        1,
        "--output",
        "run",
    )
    assert code == 0, err
    shutil.rmtree("adapter")
    torch.testing.assert_close(ours("run/last.ckpt"), expected)
    tokenizer = AutoTokenizer.from_pretrained("run/model")
    torch.testing.assert_close(
        logits(AutoModelForCausalLM.from_pretrained("run/model"), tokenizer), expected, atol=1e-4, rtol=0
    )
    assert cli("export", "--ckpt_path", "run/last.ckpt", "--adapter", "--output", "again")[0] == 0
    base = AutoModelForCausalLM.from_pretrained(model_folder(name))
    base.resize_token_embeddings(expected.shape[-1])
    torch.testing.assert_close(logits(PeftModel.from_pretrained(base, "again"), tokenizer), expected)


@pytest.mark.parametrize("file", ["adapter/adapter_model.safetensors", "base/model.safetensors"])
def test_weights_that_fit_no_layer_are_an_error(cli, model_folder, file):
    save_adapter(shutil.copytree(model_folder(), "base"))
    save_file({name.replace("layers.1", "wrapped.1"): value for name, value in load_file(file).items()}, f"{file}.new")
    Path(f"{file}.new").replace(file)
    code, _, err = cli("validate", *recipe("base", adapter="adapter"))
    assert code == 2 and "layers.1" in err and "wrapped" in err


def test_a_quantized_base_trains_only_under_lora(cli, model_folder):
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(model_folder(), quantization_config=four_bits).save_pretrained("base")
    make_tokenizer().save_pretrained("base")
    code, _, err = cli("fit", *recipe("base"))
    assert code == 2 and "LoRA" in err
    flags = "--trainer.max_steps", 1, "--model.lora_targets", "all-linear", "--output", "run"
    code, _, err = cli("fit", *recipe("base", lora_rank=2, learning_rate=0.01), *flags)
    assert code == 0, err
    assert cli("export", "--ckpt_path", "run/last.ckpt", "--output", "merged")[0] == 0
    merged = logits(AutoModelForCausalLM.from_pretrained("merged"), make_tokenizer())
    torch.testing.assert_close(merged, ours("run/last.ckpt").float(), atol=0.1, rtol=0)
    assert len([name for name in torch.load("run/last.ckpt")["state_dict"] if "lora_A" in name]) == 14
