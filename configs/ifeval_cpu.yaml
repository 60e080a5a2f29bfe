# Instruction following by RL alone, on a CPU. It needs the `harness` extra. IFEval's own prompts play no part:
# rules are added to other requests, and the dev set is split off those. See docs/guides/instructions.md.
model:
  class_path: rlvr_lightning.modules.PolicyGradient  # unscaled advantages: a rule that is followed outweighs the rest
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    group_size: 8
    max_new_tokens: 56  # most replies are cut off at first, which fit warns of. The reward teaches them to end
    temperature: 0.9
    beta: 0.01  # the guard only counts words, so this has to keep the language fluent
    lora_rank: 32
    optimizer: torch.optim.Muon
    optimizer_args: {momentum: 0.8}
    learning_rate: 3e-3
    warmup_steps: 3
    schedule: linear
    decay_steps: 207
data:
  class_path: rlvr_lightning.datamodules.IFEvalDataModule
  init_args:
    dataset: databricks/databricks-dolly-15k
    prompt_template: "{instruction}\n\n{context}"
    max_request_words: 40
    prompts_per_request: 1  # this data set has more requests than the run needs
    reply_words: 40
    held_out_rules:
      - detectable_format:multiple_sections
      - keywords:letter_frequency
      - language:response_language
      - length_constraints:nth_paragraph_first_word
    rewards:
      - {function: ifeval, args: {partial_credit: true, guard: true}}
    tasks_per_step: 8
eval:
  max_new_tokens: 72
trainer:
  max_steps: 210
  val_check_interval: 35
