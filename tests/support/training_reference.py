"""An independent training loop: a reference model under `torch.optim.AdamW`, without DeepSpeed or packing."""

import math

import numpy as np
import torch
from PIL import Image

from muap_fast.batching.packer import make_sample_dropout_keys
from muap_fast.config.data import DatasetOptions
from muap_fast.data.hashes import hash_with_salt
from muap_fast.data.missing import draw_missing_mask
from muap_fast.data.readers.reading import read_dataset
from tests.support import tiny
from tests.support.reference_vilt import ReferenceVilt, compute_task_loss

SAMPLE_COUNT = 29
BATCH_SIZE = 8
STEPS_PER_EPOCH = 4  # 8 + 8 + 8 + 5 samples
# The frozen tensor and the KL weight in each step of MuAP's cycle.
MUAP_CYCLE = [("prompts.image", 0.4), ("prompts.text", 0.3), (None, 0), (None, 0), (None, 0)]


def make_reference_settings(tiny_settings, directory):
    """Returns settings that `train_reference_model` reproduces. Without validation the adapter has the last weights."""
    return tiny_settings | {
        "data": tiny.write_data(directory / "data", splits={"train": SAMPLE_COUNT}),
        "val_fraction": 0,
        "epochs": 6,
        "shuffle": "uniform",
    }


def _load_image(path):
    with Image.open(path) as image:
        return image.copy()


def _get_batch_indices(step_index):
    epoch, batch_index = divmod(step_index, STEPS_PER_EPOCH)
    order = hash_with_salt(np.arange(SAMPLE_COUNT, dtype=np.uint64), f"order/0/{epoch}").argsort()
    return order[batch_index * BATCH_SIZE :][:BATCH_SIZE]


def _get_lr(settings, tensor_name, step_index):
    total_steps = STEPS_PER_EPOCH * settings["epochs"]
    warmup_steps = max(1, math.floor(0.1 * total_steps))
    peak_lr = settings["lr"]
    if tensor_name.startswith(("classifier", "pooler")):
        peak_lr *= settings.get("classifier_lr_scale", 1)
    decay = (total_steps - step_index) / max(1, total_steps - warmup_steps)
    if settings.get("lr_decay") == "cosine" and step_index >= warmup_steps:
        decay = 0.5 + 0.5 * math.cos(math.pi * (step_index - warmup_steps) / (total_steps - warmup_steps))
    return peak_lr * min((step_index + 1) / warmup_steps, decay)


def train_reference_model(
    settings, initial_adapter, steps, reference_class=ReferenceVilt, compute_loss=compute_task_loss
):
    """Trains from `initial_adapter` for `steps` steps. Returns the final tensors by name, and each step's loss."""
    model = reference_class(settings["backbone"], initial_adapter.options, initial_adapter.tensors)
    weight_decay = settings.get("weight_decay", 0.02)
    parameter_groups = [
        {"params": [tensor], "weight_decay": 0 if name.endswith("bias") or "norm" in name else weight_decay}
        for name, tensor in model.tensors.items()
    ]
    optimizer = torch.optim.AdamW(parameter_groups, betas=(0.9, 0.98), eps=1e-8)
    dataset = read_dataset(DatasetOptions(data=settings["data"]))
    split = dataset.splits["train"]
    targets = dataset.encode_targets("train")
    missing_mask = draw_missing_mask(split, "both", 0.6, seed=0)
    cycle = MUAP_CYCLE if initial_adapter.options.method in ("muap", "muap-lora") else [(None, 0)]
    losses = []
    for step_index in range(steps):
        indices = _get_batch_indices(step_index)
        texts = [split.texts[index] for index in indices]
        images = [_load_image(split.images[index]) for index in indices]
        dropout_keys = make_sample_dropout_keys(0, step_index, indices)
        logits = model.compute_logits(
            texts, images, missing_mask[indices], settings.get("backbone_dropout", 0), dropout_keys
        )
        frozen_name, kl_weight = cycle[step_index % len(cycle)]
        loss = compute_loss(logits, targets[indices], settings.get("label_smoothing", 0.0))
        if kl_weight:
            loss = loss + kl_weight * model.compute_divergence(missing_mask[indices])
        loss = loss + model.method_loss
        for tensor in model.tensors.values():
            tensor.grad = torch.zeros_like(tensor)
        loss.backward()
        if frozen_name:
            model.tensors[frozen_name].grad = None
        for name, group in zip(model.tensors, optimizer.param_groups, strict=True):
            group["lr"] = _get_lr(settings, name, step_index)
        optimizer.step()
        losses.append(loss.item())
    return model.tensors, losses
