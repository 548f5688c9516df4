"""Runs one batch through the engine and through a reference model, and compares logits and gradients."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from muap_fast.backbones.loading import BackboneCache, list_encoder_locations
from muap_fast.batching.packer import make_sample_dropout_keys
from muap_fast.config.compute import ComputeOptions
from muap_fast.config.data import TableOptions
from muap_fast.config.model import ModelOptions
from muap_fast.data.dataset import Labels
from muap_fast.embedding.image_embedding import ImageEmbedding
from muap_fast.embedding.make_samples import make_samples
from muap_fast.embedding.stream import stream_values
from muap_fast.engine.encoder_pass import EncoderPass
from muap_fast.engine.executor import Executor
from muap_fast.model.model import Model
from muap_fast.runtime.device_config import resolve_device_config
from tests.support import tiny
from tests.support.reference_vilt import ReferenceVilt

KL_WEIGHT = 0.4
CLASS_NAMES = ("a", "b", "c")
METHOD_SETTINGS = {
    "head": {"fusion": "head"},
    "cross": {"fusion": "cross", "prompt_length": 5},
    "mpvr input": {"method": "mpvr"},
    "mpvr attention": {"method": "mpvr", "level": "attention", "prompt_length": 6},
    "probe": {"method": "probe"},
}


def build_model(backbone, *, precision="fp32", kernels="torch", dropout=0.0, fp8=False, multilabel=False, **options):
    """Adds noise to every trainable tensor, so that a comparison notices an omitted norm or bias."""
    device_config = resolve_device_config(ComputeOptions(precision=precision, kernels=kernels))
    if isinstance(backbone, tuple):  # a text encoder and an image encoder
        locations = list_encoder_locations("", *map(str, backbone))
        loaded_backbone = BackboneCache().load_encoder_pair(locations, device_config)
    else:
        loaded_backbone = BackboneCache().load_backbone(str(backbone), device_config)
    defaults = {
        "prompt_length": 3,
        "prompt_layers": 2,
        "first_prompt_layer": 0,
        "max_text_len": 64,
        "norm_epsilon": loaded_backbone.towers[0].epsilon,
    }
    labels = Labels(CLASS_NAMES, multilabel)
    model_options = ModelOptions(**defaults | options)
    model = Model(loaded_backbone, model_options, labels, device_config, dropout=dropout, fp8_backward=fp8)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.trainables.get_adapter_tensors().items():
        is_small = tensor.ndim == 1 or tensor.shape[-2] < 32
        std = 0.1 if is_small else 0.5 * tensor.shape[-1] ** -0.5
        if name.startswith("feature_"):
            std *= 0.1
        tensor += torch.randn(tensor.shape, generator=generator).to(tensor.device) * std
    return model


def build_dual_encoder_model(backbone, **options):
    return build_model(backbone, **{"max_text_len": tiny.TOWER_POSITIONS, "first_prompt_layer": -2} | options)


def build_executor(model, **packer_fields):
    executor = Executor(model, ComputeOptions())
    executor.packer = replace(executor.packer, **packer_fields)
    return executor


@dataclass
class ParityInputs:
    texts: list
    images: list
    cases: list
    targets: np.ndarray

    @classmethod
    def from_random(cls, word_counts, cases, image_sizes=((12, 12),), multilabel=False, seed=0):
        rng = np.random.default_rng(seed)
        images = [tiny.make_image(rng, image_sizes[index % len(image_sizes)]) for index in range(len(cases))]
        targets = rng.integers(0, 2, (len(cases), 3)) if multilabel else rng.integers(0, 3, len(cases))
        return cls([tiny.make_caption(rng, count) for count in word_counts], images, list(cases), targets)

    @property
    def dropout_keys(self):
        return make_sample_dropout_keys(5, 7, np.arange(len(self.cases)))

    def build_samples(self, model):
        embedding = ImageEmbedding(model.backbone.image_embedder, model.options, "pillow")
        ((split, images),) = stream_values(self.texts, self.images, TableOptions(), embedding, len(self.texts))
        return make_samples(model, split, images, missing_mask=np.array(self.cases, np.uint8), targets=self.targets)

    def pack_batch(self, executor, typical_token_count=100):
        samples = self.build_samples(executor.model)
        return executor.packer.pack_batch(samples, np.arange(len(self.cases)), typical_token_count, self.dropout_keys)


# All three cases, with texts longer than ViLT's 40 positions and longer than the limit of 64.
MIXED_INPUTS = ParityInputs.from_random(word_counts=[3, 50, 9, 70, 45, 1], cases=[0, 0, 1, 2, 2, 1])


def _get_gradients_by_adapter_name(trainables):
    """The adapter's tensors may be views of a parameter, so the gradients pass through the parameters' own memory."""
    weights = trainables.copy_tensors()
    for parameter in trainables.parameters():
        parameter.data.copy_(parameter.grad)
    gradients = trainables.copy_tensors()
    trainables.load_tensors(weights)
    return {name: gradient for name, gradient in gradients.items() if not name.startswith("feature_")}


def compute_engine_results(model, inputs, **packer_fields):
    """Returns the logits, and the gradients of the mean loss plus the KL term under the adapter's names."""
    executor = build_executor(model, **packer_fields)
    batch = executor.run_frozen_layers(inputs.pack_batch(executor))
    parameters, prompts = executor.call_method(step=None)
    with torch.no_grad():
        table = model.method_caller.call_for_batch(parameters.prompt_table, batch, None).table
        batch_parameters = parameters._replace(prompt_table=table)
        executor.merged_weights.merge_parameters(parameters)
        encoder_pass = EncoderPass(
            model.encoder,
            executor.dispatcher,
            batch,
            batch_parameters,
            executor.merged_weights,
            dropout_rate=model.dropout,
            training=True,
        )
        logits = model.compute_logits(encoder_pass.features)

    grad_scale = torch.tensor(1 / len(inputs.cases), device=table.device)
    gradients = executor.compute_gradients(batch, 0, parameters.detach(), grad_scale).tensors
    model.trainables.zero_grad()
    direct_parameters = [*model.trainables.head.parameters(), *model.method_caller.batch_parameters]
    for parameter, gradient in zip(direct_parameters, gradients[len(parameters) :], strict=True):
        parameter.grad = gradient
    objective = sum((tensor * gradient).sum() for tensor, gradient in zip(parameters, gradients, strict=False))
    if prompts.divergence is not None:
        objective = objective + KL_WEIGHT * prompts.divergence[inputs.cases].mean()
    if objective.requires_grad:
        objective.backward()
    return {"logits": logits.cpu(), **_get_gradients_by_adapter_name(model.trainables)}


def compute_reference_results(backbone, model, inputs, dtype=torch.float64, reference_class=ReferenceVilt):
    reference = reference_class(backbone, model.options, model.trainables.copy_tensors(), dtype)
    logits = reference.compute_logits(inputs.texts, inputs.images, inputs.cases, model.dropout, inputs.dropout_keys)
    divergence = reference.compute_divergence(inputs.cases) if "prompts.text" in reference.tensors else 0
    (reference.compute_loss(logits, inputs.targets) + KL_WEIGHT * divergence + reference.method_loss).backward()
    gradients = {
        name: torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        for name, tensor in reference.tensors.items()
    }
    return {"logits": logits.detach(), **gradients}


def compute_errors(actual, expected):
    """Returns, for each tensor, the largest difference as a fraction of the largest expected value."""
    assert actual.keys() == expected.keys()
    return {
        name: ((actual[name].double() - values).abs().max() / values.abs().max().clamp(min=1e-30)).item()
        for name, values in expected.items()
    }


def assert_parity(backbone, model, inputs, reference_class=ReferenceVilt, tolerance=1e-4, **packer_fields):
    """Returns the errors, having checked them."""
    actual = compute_engine_results(model, inputs, **packer_fields)
    errors = compute_errors(actual, compute_reference_results(backbone, model, inputs, reference_class=reference_class))
    assert all(error <= tolerance for error in errors.values()), errors
    return errors
