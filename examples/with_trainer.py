"""transformers' Trainer, training LoRA adapters: python examples/with_trainer.py"""

import tempfile

import peft
import tiny
import transformers

import lowtide

model = peft.get_peft_model(tiny.build_llama(), peft.LoraConfig(task_type="CAUSAL_LM"))
lowtide.fit(model, tiny.parse_budget("40MiB"))  # the one added line

with tempfile.TemporaryDirectory() as directory:
    settings = transformers.TrainingArguments(directory, max_steps=3, gradient_accumulation_steps=2, report_to=[])
    pad = transformers.DataCollatorForLanguageModeling(tiny.build_tokenizer(), mlm=False)
    transformers.Trainer(model, settings, data_collator=pad, train_dataset=tiny.build_dataset()).train()
print(lowtide.report(model))
