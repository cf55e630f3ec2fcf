"""A LightningModule that has no forward of its own: python examples/with_lightning.py"""

import lightning
import tiny
import torch

import lowtide


class Language(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(tiny.build_layers())

    def training_step(self, ids, batch_idx):
        hidden = ids
        for layer in self.layers:
            hidden = layer(hidden)
        return tiny.compute_loss(hidden, ids)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


model = lowtide.fit(Language(), tiny.parse_budget("60MiB"))  # the one added line

trainer = lightning.Trainer(devices=1, max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(model, torch.utils.data.DataLoader(tiny.make_batch(24), batch_size=8))
print(lowtide.report(model))
