"""The help that comes at once, since it imports nothing heavy."""

from rlvr_lightning.configs import shipped

COMMANDS = {
    "fit": "Train a model, or resume a run from --ckpt_path.",
    "validate": "Score a checkpoint, an untrained model or another player on the dev set.",
    "test": "The same, on --data.test_file.",
    "predict": "Write a model's replies to a file of prompts.",
    "score": "Score a file of predictions. It loads no model.",
    "check": "Try a config in seconds, before a long run.",
    "collect": "Play episodes with any player, and save them as conversations for SFT.",
    "pipeline": "Run a file's stages in order, and carry on where it left off.",
    "init-model": "Write a tiny untrained model for an environment.",
    "export": "Turn a checkpoint into a Hugging Face model, an adapter or a Space.",
    "play": "Try a model on a page in your browser.",
    "report": "Write one HTML file about one run or several.",
}

FIT = f"""\
usage: rlvr-lightning fit --config CONFIG [options]

{COMMANDS["fit"]}
A checkpoint's settings come first, then each --config, then the flags.

The run:
  --config FILE                    A YAML file, or a shipped one such as quickstart.yaml.
  --output FOLDER                  Where the run goes. A run that is already there carries on.
  --ckpt_path FILE                 Resume from a checkpoint: a path, or hf://OWNER/REPO/last.ckpt.
  --trust_checkpoint               Run the code that the checkpoint names.
  --seed_everything N
  --trainer.max_steps N
  --trainer.val_check_interval N   Steps between evaluations.
  --trainer.devices N
  --trainer.strategy NAME          ddp or fsdp, for several devices.
  --trainer.precision NAME         bf16-mixed or 32-true.
  --loggers NAME ...               tensorboard, csv, wandb.
  --hub.repo_id OWNER/NAME         Push the model to the Hugging Face Hub.

The algorithm:
  --model CLASS                    GRPO, CISPO, DAPO, DrGRPO, GSPO, MaxRL, RAFT, RLOO, GiGPO, TreeCredit,
                                   PPO, Distill, SFT, or your own.
  --model.model_name_or_path NAME  A Hub id or a folder.
  --model.learning_rate RATE
  --model.group_size N             Episodes for each task.
  --model.max_new_tokens N         The limit on one reply.
  --model.temperature T
  --model.beta WEIGHT              Of the KL term against the starting model.
  --model.chat_template_kwargs MAP Such as '{{"enable_thinking": false}}'.

To sample elsewhere, or earlier:
  --model.sampler vllm             On vLLM: a server that the run starts, or those of --model.vllm_servers.
  --model.max_lag N                Steps that sampling may run ahead of the update.

If memory runs out:
  --model.lora_rank N              Train an adapter, and not all weights.
  --model.quantization NAME        nf4 or int8, under an adapter.
  --model.micro_batch_tokens N     Tokens in one backward pass. The gradient stays the same.
  --model.activation_checkpointing true

The tasks:
  --data CLASS                     PromptDataModule, CountdownDataModule, TicTacToeDataModule, ...
  --data.train_file FILE           CSV, TSV, JSON, JSONL or Parquet.
  --data.dev_file FILE             Chooses best.ckpt. By default, a part of the training tasks.
  --data.test_file FILE            Kept out of training, for the test command.
  --data.rewards LIST              For PromptDataModule: '[exact_match]', or '[file.py:function]'.
  --data.tools LIST                Functions that the model may call: '[tools.py:add]'.
  --data.time_limit SECONDS        For one call of an environment, a tool or a reward.
  --data.workers N                 Processes for plain tools and rewards, so that slow calls overlap.
  --data.tasks_per_step N
  --data.dev_size N

More:
  --model.help GRPO                All options of an algorithm.
  --data.help PromptDataModule     All options of a DataModule.
  --help_all                       All the others, the Trainer's among them.
  --print_config                   The values in force."""


def overview() -> str:
    commands = "\n".join(f"  {name:<12}{text}" for name, text in COMMANDS.items())
    return (
        "usage: rlvr-lightning COMMAND [options]\n\n"
        "Reinforcement learning with verifiable rewards for language models.\n\n"
        f"commands:\n{commands}\n\nshipped configs:\n  " + "\n  ".join(shipped()) + "\n\n"
        "Start with:  rlvr-lightning fit --config quickstart.yaml\n"
        "A command's options:  rlvr-lightning COMMAND --help"
    )
