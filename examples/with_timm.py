"""An image classifier from timm: python examples/with_timm.py"""

import timm
import tiny
import torch

import lowtide

model = timm.create_model("resnet18", num_classes=10)
lowtide.fit(model, tiny.parse_budget("230MiB"))  # the one added line

optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    images, labels = torch.randn(8, 3, 224, 224), torch.randint(10, (8,))
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
print(lowtide.report(model))
