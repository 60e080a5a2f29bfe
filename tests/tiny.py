"""Small random models, a small tokenizer and a small task. A large init scale makes every wrong neighbour show."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rlvr_lightning.environments import Environment, Score

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 2048}
DECODER = SIZES | {"intermediate_size": 64, "num_key_value_heads": 2}
ARCHITECTURES = {
    "qwen2": ("qwen2", DECODER | {"tie_word_embeddings": True, "attention_dropout": 0.3}),
    "gpt2": ("gpt2", SIZES),
    "lfm2": ("lfm2", DECODER | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}),
    "sliding": ("mistral", DECODER | {"sliding_window": 5}),
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),  # not for the tree
}


def make_tokenizer(template=CHATML, adds_bos=False, special=()):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", *special]
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(
        ["system user assistant think answer move Numbers Target the and hello again Say"], trainer
    )
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", bos_token="<s>", chat_template=template
    )


def make_model(name="qwen2", vocab_size=330, **changes):
    kind, sizes = ARCHITECTURES[name]
    tokens = {"vocab_size": vocab_size, "eos_token_id": 2, "pad_token_id": None, "bos_token_id": 3}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{"initializer_range": 0.2, **tokens, **sizes, **changes})
    return AutoModelForCausalLM.from_config(config).eval()


def save_model(folder, name="qwen2", **changes):
    make_model(name, **changes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


class Letters(Environment):
    """Rewards the share of letters, so that even a random model's rewards differ. Some episodes have more turns."""

    def __init__(self, max_turns: int = 1):
        self.max_turns = max_turns

    def make_task(self, rng):
        return {"number": rng.randrange(10 ** rng.randint(2, 6))}

    def start(self, task):
        return [{"role": "system", "content": "Say hello"}, {"role": "user", "content": str(task["number"])}]

    def respond(self, task, replies):
        return "again" if len(replies[-1]) % 3 else None

    def score(self, task, replies):
        text = "".join(replies)
        share = sum(c.isascii() and c.isalpha() for c in text) / max(1, len(text))
        return Score(share, {"accuracy": share > 0.6})


def relative_gap(a, b):
    """Between two dicts of tensors."""
    assert a.keys() == b.keys()
    size = sum(b[name].double().square().sum() for name in b)
    assert size > 0
    return float((sum((a[name].double() - b[name]).square().sum() for name in a) / size).sqrt())
