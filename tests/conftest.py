import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from muap_fast.config.model import METHOD_OPTIONS
from muap_fast.model.methods import BUILT_IN_METHODS, PromptMethod
from muap_kernels.dispatch import autotuning  # The package selects Triton's mode, before any test imports Triton.
from tests.support import tiny

ROOT = Path(__file__).parent.parent
# Subprocesses of tests import from this checkout, and use one thread each so that they don't oversubscribe the cores.
IMPORT_PATHS = [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, IMPORT_PATHS))
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
torch.set_float32_matmul_precision("highest")  # Some containers enable TF32, and only public calls reset it.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def temporary_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUAP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def deterministic_autotuning():
    """On a CPU all candidates tie, so the same one wins in every cache, and no result's bits depend on a timing."""
    make_timer = autotuning.make_timer
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            autotuning, "make_timer", lambda call, on_gpu: make_timer(call, on_gpu) if on_gpu else lambda: 1.0
        )
        yield


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"])
def device(request):
    """The GPU where there is one. Otherwise kernels run in Triton's interpreter."""
    return torch.device(request.param)


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    return tiny.write_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    return tiny.write_towers(tmp_path_factory.mktemp("siglip"), "siglip")


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    return tiny.write_towers(tmp_path_factory.mktemp("clip"), "clip")


@pytest.fixture(scope="session")
def tiny_encoders(tmp_path_factory):
    """Maps the name of a text encoder or an image encoder to its directory."""
    from tests.support.tiny_encoders import EncoderDirectories

    return EncoderDirectories(tmp_path_factory.mktemp("encoders"))


@pytest.fixture(params=["siglip", "clip"])
def towers(request):
    return request.getfixturevalue(f"tiny_{request.param}")


@pytest.fixture(params=["vilt", "siglip", "clip"])
def family(request):
    return request.param


@pytest.fixture
def family_backbone(request, family):
    """The directory of the tiny backbone of `family`."""
    return request.getfixturevalue("tiny_backbone" if family == "vilt" else f"tiny_{family}")


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return tiny.write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def tiny_settings(tiny_backbone, tiny_data, tmp_path):
    """The settings of a run of 12 steps, in float32 on any device."""
    return tiny.SETTINGS | {"data": tiny_data, "backbone": tiny_backbone, "output": tmp_path / "run"}


@pytest.fixture(scope="session")
def tiny_run(tiny_backbone, tiny_data, tmp_path_factory):
    """A finished run that all tests share. Tests must not modify it."""
    import muap_fast

    output = tmp_path_factory.mktemp("run")
    return muap_fast.train(**tiny.SETTINGS, data=tiny_data, backbone=tiny_backbone, output=output)


@pytest.fixture
def isolated_registries():
    """Unregisters the methods that the test defines."""
    with mock.patch.dict(PromptMethod.registry), mock.patch.dict(METHOD_OPTIONS):
        yield


@pytest.fixture
def built_in_methods_only(isolated_registries):
    """Hides the settings of methods that other test modules registered on import."""
    for name, method_class in PromptMethod.registry.items():
        if method_class not in BUILT_IN_METHODS:
            del METHOD_OPTIONS[name]
