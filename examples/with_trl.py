"""TRL's SFTTrainer, whose own checkpointing lowtide replaces: python examples/with_trl.py"""

import tempfile

import tiny
import trl

import lowtide

with tempfile.TemporaryDirectory() as directory:
    settings = trl.SFTConfig(directory, max_steps=3, per_device_train_batch_size=4, bf16=False, report_to=[])
    trainer = trl.SFTTrainer(
        tiny.build_llama(), settings, train_dataset=tiny.build_dataset(), processing_class=tiny.build_tokenizer()
    )
    lowtide.fit(trainer.model, tiny.parse_budget("110MiB"))  # the one added line
    trainer.train()
print(lowtide.report(trainer.model))
