"""A diffusers U-Net under accelerate, in mixed precision: python examples/with_accelerate.py"""

import accelerate
import diffusers
import tiny
import torch

import lowtide

blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
unet = diffusers.UNet2DModel(block_out_channels=(32, 64), layers_per_block=1, **blocks)
scheduler = diffusers.DDPMScheduler()

accelerator = accelerate.Accelerator(mixed_precision="bf16")
unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters()))
lowtide.fit(unet, tiny.parse_budget("40MiB"))  # the one added line

for _ in range(3):
    images, noise = torch.randn(2, 8, 3, 32, 32, device=accelerator.device)
    times = torch.randint(1000, (8,), device=accelerator.device)
    predicted = unet(scheduler.add_noise(images, noise, times), times).sample
    accelerator.backward(torch.nn.functional.mse_loss(predicted, noise))
    optimizer.step()
    optimizer.zero_grad()
print(lowtide.report(unet))
