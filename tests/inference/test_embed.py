"""`muap embed` and `Predictor.embed`."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import muap_fast
from muap_fast.cli.main import main
from muap_fast.errors import ConfigError, DataError, OutputError
from muap_fast.inference import input_reader, sample_embeddings
from muap_fast.storage.files import get_cache_root
from tests.support import tiny

COLUMNS = ("text_embedding", "image_embedding")


@pytest.fixture(scope="module")
def runs(tiny_data, tiny_siglip, tmp_path_factory):
    settings = {"data": tiny_data, "backbone": tiny_siglip, "baselines": False, "precision": "fp32"}
    method_settings = {"probe": {}, "auto": {"preset": "fast"}, "lora": {"epochs": 1, "val_fraction": 0.0, "lr": 0.05}}
    return {
        method: muap_fast.train(**settings | extra, method=method, output=tmp_path_factory.mktemp(method))
        for method, extra in method_settings.items()
    }


@pytest.fixture
def inputs(tiny_data):
    """The first two rows of the training table, a new sample, and two samples that lack a modality."""
    first, second = tiny.read_csv(tiny_data / "train.csv")[:2]
    new_image = tiny.make_image(np.random.default_rng(9))
    texts = [first["text"], second["text"], "ten ten ten nine", None, first["text"]]
    images = [tiny_data / first["image"], (tiny_data / second["image"]).read_bytes(), new_image, new_image, None]
    return texts, images


@pytest.mark.parametrize("method", ["probe", "lora"])
def test_head_reproduces_the_predictions_from_the_embeddings(method, runs, inputs):
    predictor = muap_fast.load(runs[method], precision="fp32")
    embeddings = predictor.embed(*inputs)
    device = predictor.model.device_config.device
    vectors = {name: torch.from_numpy(embeddings[f"{name}_embedding"]).to(device) for name in ("text", "image")}
    present = {name: ~matrix.isnan().all(1) for name, matrix in vectors.items()}
    assert present["text"].tolist() == [True, True, True, False, True] and not present["image"][4]
    logits = predictor.model.trainables.head({name: matrix.nan_to_num() for name, matrix in vectors.items()}, present)
    rows = predictor.predict(*inputs)
    assert embeddings["id"] == [row["id"] for row in rows]
    expected = torch.tensor([[row[f"p_{label}"] for label in predictor.labels] for row in rows])
    torch.testing.assert_close(logits.detach().softmax(1).cpu(), expected)


@pytest.mark.parametrize("method", ["probe", "auto"])
def test_only_what_the_cache_lacks_is_encoded(method, runs, inputs, tmp_path, monkeypatch):
    encoded_cases = []
    compute_features = sample_embeddings.compute_features

    def record_cases(executor, parameters, samples, sample_indices):
        encoded_cases.append(dict(zip(sample_indices.tolist(), samples.missing_mask[sample_indices], strict=True)))
        return compute_features(executor, parameters, samples, sample_indices)

    def measure_cache():
        return {path: path.stat().st_size for path in (get_cache_root() / "images").rglob("*")}

    monkeypatch.setattr(sample_embeddings, "compute_features", record_cases)
    predictor = muap_fast.load(runs[method], precision="fp32")
    cache_sizes = measure_cache()
    cached = predictor.embed(*inputs)
    assert measure_cache() == cache_sizes
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path))
    computed = predictor.embed(*inputs)
    assert encoded_cases == [{2: 0, 3: 1}, {0: 0, 1: 0, 2: 0, 3: 1, 4: 2}]
    for column in COLUMNS:
        assert cached[column].shape == (5, tiny.SIZES["hidden_size"])
        torch.testing.assert_close(cached[column], computed[column], equal_nan=True)


def test_command_streams_chunks_with_nulls_and_skips_bad_rows(runs, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(input_reader, "CHUNK_SIZE", 2)
    Image.new("RGB", (12, 12)).save(tmp_path / "new.png")
    table_path, output = tmp_path / "table.csv", tmp_path / "e.parquet"
    table_path.write_text(f"id,text,image\na,one,absent.png\nb,,{tiny_data}/train0.png\nc,two,\nd,three,new.png\n")
    predictor = muap_fast.load(runs["auto"])
    with pytest.raises(DataError, match=r"absent\.png"):
        predictor.embed_file(table_path, output)
    assert not output.exists()
    flags = tiny.to_flags({"data": table_path, "output": output, "on_bad_rows": "skip"})
    main(["embed", str(runs["auto"].folder), *flags])
    assert pq.ParquetFile(output).num_row_groups == 2
    columns = pq.read_table(output).to_pydict()
    assert list(columns) == ["id", *COLUMNS] and columns["id"] == ["b", "c", "d"]
    expected = predictor.embed([None, "two", "three"], [tiny_data / "train0.png", None, tmp_path / "new.png"])
    assert columns["text_embedding"][0] is None and columns["image_embedding"][1] is None
    for column, indices in zip(COLUMNS, ([1, 2], [0, 2]), strict=True):
        actual = np.array([columns[column][index] for index in indices], np.float32)
        torch.testing.assert_close(actual, expected[column][indices])


def test_joint_backbone_has_one_vector_for_each_sample(tiny_run):
    predictor = muap_fast.load(tiny_run)
    embeddings = predictor.embed(data=[{"id": "x", "text": "one"}])
    assert embeddings.keys() == {"id", "joint_embedding"} and embeddings["id"] == ["x"]
    assert np.isfinite(embeddings["joint_embedding"]).all()
    assert predictor.embed([])["joint_embedding"].shape == (0, tiny.SIZES["hidden_size"])


def test_output_is_checked_before_any_work(tiny_run, tmp_path):
    predictor = muap_fast.load(tiny_run)
    with pytest.raises(ConfigError, match=r"must name a \.parquet file"):
        predictor.embed_file("absent.csv", tmp_path / "e.csv")
    (tmp_path / "e.parquet").write_text("mine")
    with pytest.raises(OutputError, match="would overwrite"):
        predictor.embed_file("absent.csv", tmp_path / "e.parquet")


def test_second_image_column_has_the_vectors_of_the_image_tower(tiny_data, tiny_siglip, tmp_path):
    table = [row | {"back": row["image"]} for row in tiny.read_csv(tiny_data / "train.csv")]
    settings = {"image_column": ["image", "back"], "image_dir": tiny_data, "method": "probe", "baselines": False}
    predictor = muap_fast.load(muap_fast.train(data=table, backbone=tiny_siglip, output=tmp_path, **settings))
    paths = [tiny_data / "train0.png", tiny_data / "train1.png"]
    embeddings = predictor.embed(images=paths, columns={"back": [paths[1], None]})
    torch.testing.assert_close(embeddings["image2_embedding"][0], embeddings["image_embedding"][1])
    assert np.isnan(embeddings["image2_embedding"][1]).all()


def test_embedding_stores_its_choice_of_implementations(runs, inputs, tiny_siglip, tmp_path, monkeypatch):
    monkeypatch.setenv("MUAP_CACHE", str(tmp_path))
    predictor = muap_fast.load(runs["lora"], backbone=tiny_siglip)
    predictor.embed(*inputs)
    autotune_cache = predictor.executor.dispatcher.autotune_cache
    assert autotune_cache and predictor.model.device_config.create_dispatcher().autotune_cache == autotune_cache
