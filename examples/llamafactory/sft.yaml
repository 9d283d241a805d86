# LlamaFactory 0.9.5. docs/llamafactory.md has the commands.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
stage: sft
finetuning_type: full
template: default
dataset: alpaca_en_demo
cutoff_len: 256
output_dir: runs/llamafactory

use_hyper_parallel: true
hyper_parallel_args: examples/llamafactory/hyper_parallel.json

do_train: true
per_device_train_batch_size: 2
learning_rate: 1.0e-4
max_steps: 20
logging_steps: 1
save_steps: 10
report_to: none
