"""The baseline: one client after another, on data that stays on the GPU or comes from loaders."""

import os
import random

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.gpu.work import DEVICE, chosen, photo_folder
from benchmarks.speed.work import report

work = chosen()
model = work.build().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=work.lr)


def photo_loader():
    steps = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    return DataLoader(
        datasets.ImageFolder(photo_folder(), transform),
        work.batch,
        shuffle=True,
        num_workers=max(1, len(os.sched_getaffinity(0)) - 2),
        pin_memory=DEVICE == "cuda",
        persistent_workers=True,
        multiprocessing_context="fork",
    )


def batches_of(client):
    images, labels = work.samples_of(client)
    order = torch.randperm(len(labels), device=DEVICE)
    return ((images[rows], labels[rows]) for rows in order.split(work.batch))


loader = photo_loader() if work.variant == "photos" else None
live = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
for round in range(1, work.rounds + 1):
    start, total = [own.clone() for own in live], [torch.zeros_like(own) for own in live]
    for client in random.Random(round).sample(range(work.clients), work.per_round):
        torch._foreach_copy_(live, start)
        for batch in loader or batches_of(client):
            images, labels = (side.to(DEVICE, non_blocking=True) for side in batch)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        torch._foreach_add_(total, live, alpha=1 / work.per_round)
    torch._foreach_copy_(live, total)
    work.after_round(model, round)
    report(round=round)
report(outcome=work.outcome(model))
