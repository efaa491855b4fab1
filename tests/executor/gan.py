"""A toy GAN, and data for a recipe that trains it."""

import torch
from torch import nn
from torch.nn.functional import softplus

from lockstep import Executor, ExecutorConfig, Phase
from lockstep.executor.distributed.fsdp import shard
from lockstep.executor.distributed.ranks import Ranks

PARTS = ("discriminator", "generator")
CLIPS = {"discriminator": 0.2, "generator": 0.5}


class Gan(nn.Module):
    unshipped_keys = ("discriminator",)

    def __init__(self, noisy=True):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1))
        self.discriminator = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1))
        self.noisy = noisy

    def forward(self, batch, device):
        x, real = batch["x"].to(device), batch["y"].to(device)[:, None]
        fake = self.generator(x + 0.1 * torch.randn_like(x) if self.noisy and self.training else x)
        on_fake, on_real = (self.discriminator(torch.cat([x, y], 1)) for y in (fake, real))
        if batch["turn"] == "discriminator":  # Nothing is detached: the phase has to keep the generator out.
            return {"loss": (softplus(on_fake) + softplus(-on_real)).mean()}
        return {"loss": softplus(-on_fake).mean(), "error": (fake - real).abs().mean()}


class Points:
    def __init__(self, sources):
        self.x = torch.randn(int(sources[0]), 4, generator=torch.Generator().manual_seed(int(sources[0])))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "y": self.x[index, 0] * self.x[index, 1]}


def phases_of(model):
    optimizers = [torch.optim.AdamW(getattr(model, part).parameters(), 0.01, eps=1e-5) for part in PARTS]
    return [
        Phase(part, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, rate), CLIPS[part])
        for part, optimizer, rate in zip(PARTS, optimizers, (0.9, 0.95), strict=True)
    ]


def build(model_dir=None, noisy=True, hooks=(), fsdp=False, frontend=None, **config):
    torch.manual_seed(0)
    model, config = Gan(noisy), {"max_epoch": 2, "log_interval": 2, "device": "cpu", **config}
    if fsdp:
        shard(model, Ranks(config["device"]))
    config = ExecutorConfig(model_dir=model_dir, **config)
    return Executor(model, phases_of(model), config=config, hooks=hooks, frontend=frontend)
