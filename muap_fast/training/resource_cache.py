"""Loads a backbone and a dataset, and keeps them for the next run in this process."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from muap_fast.backbones.backbone import Backbone
from muap_fast.backbones.encoders.pair import describe_frozen_encoders
from muap_fast.backbones.loading import BackboneCache, list_encoder_locations
from muap_fast.config.resolve import resolve_default_method
from muap_fast.config.training import TrainOptions
from muap_fast.data.bad_rows import BadRow
from muap_fast.data.dataset import Dataset
from muap_fast.data.readers.reading import read_dataset
from muap_fast.embedding.attach import attach_backbone_images
from muap_fast.embedding.images import PreparedImages
from muap_fast.errors import DataError
from muap_fast.model.model import validate_model_settings
from muap_fast.runtime.console import logger
from muap_fast.runtime.device_config import DeviceConfig
from muap_fast.runtime.distributed import get_distributed_context
from muap_fast.training.default_backbone import select_backbone_name
from muap_fast.training.extra_modalities import require_backbone_support
from muap_fast.training.kept_classes import require_new_classes


class LoadedDataset(NamedTuple):
    """A dataset as its files define it, before any sample is held out."""

    dataset: Dataset
    images: PreparedImages
    bad_rows: list[BadRow]


def _require_same_rows_on_all_ranks(dataset: Dataset) -> None:
    """Each rank builds its own in-memory tables, and may have shuffled or sampled them with another seed."""
    distributed = get_distributed_context()
    if distributed.world_size == 1:
        return
    columns = [(split.ids, split.texts, split.labels, split.extras.features) for split in dataset.splits.values()]
    digests = distributed.gather_objects(hashlib.sha256(json.dumps(columns).encode()).digest())
    if len(set(digests)) > 1:
        raise DataError("the ranks of one job were given different rows: shuffle and sample with a fixed seed")


class ResourceCache:
    """Keeps the last backbone, and the last dataset with its embedded images.

    `tables` maps a source setting to the in-memory table that a Python caller passed in place of a path.
    """

    def __init__(self, tables: Mapping[str, Any] | None = None) -> None:
        self.backbones = BackboneCache()
        self._tables = tables or {}
        self._dataset_key: object = None
        self._images_key: object = None
        self._loaded_dataset: LoadedDataset | None = None

    def _load_backbone(
        self, options: TrainOptions, backbone_name: str, benchmark: str | None, device_config: DeviceConfig
    ) -> tuple[Backbone, str | None]:
        """Returns the backbone, and the name of the image encoder that was attached to it, if it needs one."""
        if options.encoder_count:
            locations = list_encoder_locations(backbone_name, options.text_backbone, options.image_backbone)
            backbone = self.backbones.load_encoder_pair(locations, device_config)
        else:
            backbone = self.backbones.load_backbone(backbone_name, device_config)
        require_backbone_support(options, backbone)
        model_options = resolve_default_method(options, benchmark, backbone.is_pair).model
        validate_model_settings(backbone, model_options, options.schedule.backbone_dropout)
        encoder_name = backbone.family.select_image_encoder(options.resnet, bool(options.dataset.region_features))
        if encoder_name:
            return self.backbones.attach_image_encoder(encoder_name), encoder_name
        return backbone, None

    def load(
        self, options: TrainOptions, device_config: DeviceConfig, kept_classes: tuple[str, ...] = ()
    ) -> tuple[Backbone, LoadedDataset]:
        """`kept_classes` are those of --keep-classes."""
        image_options = options.model.get_image_options()
        dataset_key = options.dataset, kept_classes

        def get_images_key(backbone_name: str) -> object:
            device = device_config.device, device_config.dtype
            return image_options, options.image_backbone or backbone_name, options.resnet, device

        if self._loaded_dataset is not None and self._dataset_key == dataset_key:
            backbone_name = select_backbone_name(options, self._loaded_dataset.dataset)
            if self._images_key == get_images_key(backbone_name):
                benchmark = self._loaded_dataset.dataset.benchmark
                backbone, _ = self._load_backbone(options, backbone_name, benchmark, device_config)
                return backbone, self._loaded_dataset

        self._loaded_dataset = None  # Its memory is freed before the next dataset is read.
        # The data is read first, so that a wrong path is reported before a download.
        dataset = read_dataset(options.dataset, tables=self._tables, kept_classes=kept_classes)
        if kept_classes:
            require_new_classes(dataset, kept_classes)
        if self._tables:
            _require_same_rows_on_all_ranks(dataset)
        backbone_name = select_backbone_name(options, dataset)
        backbone, encoder_name = self._load_backbone(options, backbone_name, dataset.benchmark, device_config)
        for line in describe_frozen_encoders(backbone):
            logger.info(line)
        if encoder_name:
            logger.info(f"Without --region-features, the grid of {encoder_name} stands in for regions")
        self._loaded_dataset = LoadedDataset(*attach_backbone_images(backbone, dataset, options.dataset, image_options))
        self._dataset_key = dataset_key
        self._images_key = get_images_key(backbone_name)
        return backbone, self._loaded_dataset
