"""The class that `stored/lightning-v1.pt` names."""

import lightning


class Regressor(lightning.LightningModule):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_index):
        return self.layers(batch).square().mean()
