"""No Trainer: `explain` names a misplaced tensor, and `compare` checks the device against a CPU reload."""

import traceback

import torch
from torch import nn
from torch.utils.data import DataLoader
from toy import loaders

from lightning_devguard import compare, explain, rehearsal

device = "cuda" if torch.cuda.is_available() else rehearsal()["strategy"].root_device
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
train, val = loaders()


def accuracy(loader: DataLoader) -> float:
    hits = []
    for points, labels in loader:  # they stay on the CPU
        hits.append(model(points).argmax(1) == labels)
    return torch.cat(hits).float().mean().item()


for x, y in train:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
    optimizer.step()

try:
    with explain(model):
        accuracy(val)
except RuntimeError as error:
    print(*traceback.format_exception_only(error))

print(compare(model.eval(), next(iter(val))[0].to(device)))
