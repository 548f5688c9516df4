"""Measures SigLIP's step and cache fill, and the probe from files to adapter against transformers and scikit-learn."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import muap_fast
from bench import steps
from bench.encoding import TransformersEncoder
from bench.isolation import use_empty_cache
from bench.job import Job
from bench.parts import ENCODING_VARIANT, SCIKIT_LEARN_BASELINE
from bench.timing import measure_rate, record_durations
from bench.workloads import SPLIT_NAMES, build_loader, ensure_backbone_directory, ensure_data_directory
from muap_fast.backbones.families import BackboneFamily
from muap_fast.backbones.pretrained import read_pretrained
from muap_fast.cache.directory import clear_stores
from muap_fast.config.training import TrainOptions
from muap_fast.runtime.device_config import resolve_device_config
from muap_fast.runtime.library_versions import set_inverse_strength
from muap_fast.training.input_loading import load_data
from muap_fast.training.probe import INVERSE_STRENGTHS
from muap_fast.training.resource_cache import ResourceCache


def _measure_encoding_rate(job: Job, settings: Mapping[str, Any]) -> float:
    """Returns the samples a second from files to a full cache. An untimed first fill loads the weights and kernels."""
    warmup_resources = ResourceCache()
    timed_resources = ResourceCache()
    timed_resources.backbones = warmup_resources.backbones
    build_loader(job, warmup_resources, "siglip", **settings)
    clear_stores()
    return measure_rate(lambda _: len(build_loader(job, timed_resources, "siglip", **settings).samples))


def measure_siglip_steps(job: Job, dropout_by_baseline: Mapping[str, float]) -> None:
    """Times filling the cache, and then the engine's steps from that warm cache against the baselines."""
    settings = {"batch_size": job.size.siglip_batch_size}
    with use_empty_cache(job):
        job.record_metrics(samples_per_second={ENCODING_VARIANT: _measure_encoding_rate(job, settings)})
        steps.measure_steps(job, "siglip", {"engine": settings}, dropout_by_baseline)


def measure_probe(job: Job, data: str | None, backbone: str | None) -> None:
    """Times each side once, from loading the weights to a saved classifier and its test score.

    Without `data` and `backbone`, both are generated. Before the timing, the engine reads the tables and draws the
    missing samples for the baseline, which also loads the files into the page cache for both sides.
    """
    from sklearn.linear_model import LogisticRegression

    description = f"{Path(data or 'generated').name}, on {Path(backbone or 'random weights').name}"
    job.record_metrics(inputs={"data": description})
    settings: dict[str, Any] = {
        "method": "probe",
        "missing": "both",
        "backbone": backbone or str(ensure_backbone_directory(job, "siglip")),
        "data": data or str(ensure_data_directory(job, "siglip", job.size.run_sample_counts)),
    }
    options = TrainOptions(**settings)
    backbone_directory = read_pretrained(settings["backbone"], None, BackboneFamily.registry).directory
    device_config = resolve_device_config(options.compute)
    with use_empty_cache(job):
        run_data = load_data(options, job.directory, device_config, ResourceCache())
    dataset = run_data.dataset
    if dataset.multilabel or not all(name in dataset.splits and dataset.splits[name].labels for name in SPLIT_NAMES):
        raise ValueError("the probe's benchmark needs one label a sample, in training, validation and test")
    job.record_metrics(samples={name: len(split) for name, split in dataset.splits.items()})

    def run_engine(_round_index: int) -> None:
        # The baseline fits no other baselines and does not calibrate either.
        run = muap_fast.train(output=scratch_directory / "run", baselines=False, calibrate=False, **settings)
        job.record_metrics(test_accuracy={"engine": run.metrics["test"]["accuracy"]})

    def run_baseline(_round_index: int) -> None:
        features = TransformersEncoder(backbone_directory, device_config).compute_features(run_data)
        train, val, test = ((features[name], dataset.encode_targets(name)) for name in SPLIT_NAMES)
        classifiers = [
            set_inverse_strength(LogisticRegression(max_iter=1000), inverse_strength).fit(*train)
            for inverse_strength in INVERSE_STRENGTHS
        ]
        best_classifier = max(classifiers, key=lambda classifier: classifier.score(*val))
        (scratch_directory / "classifier.pickle").write_bytes(pickle.dumps(best_classifier))
        job.record_metrics(test_accuracy={SCIKIT_LEARN_BASELINE: best_classifier.score(*test)})

    with use_empty_cache(job) as scratch_directory:
        record_durations(job, "seconds", {"engine": run_engine, SCIKIT_LEARN_BASELINE: run_baseline}, round_count=1)
    seconds = job.metrics["seconds"]
    if len(seconds) == 2:  # Neither side failed.
        speedup = seconds[SCIKIT_LEARN_BASELINE] / seconds["engine"]
        job.record_metrics(speedup={"engine": {SCIKIT_LEARN_BASELINE: speedup}})
