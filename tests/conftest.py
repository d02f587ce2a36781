import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from ascjax import components
from ascjax.machine.program_cache import cache_compilations
from tests.support import tiny, write_classes

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
# Two CPU devices on any machine, so that every training test also runs the data-parallel path.
# With an empty JAX_PLATFORMS, the tests of kernels, front ends and networks run on an accelerator.
CHOICES = {"jax_platforms": os.environ.get("JAX_PLATFORMS", "cpu"), "jax_num_cpu_devices": 2}
# Compiling is most of the suite's time. This turns off LLVM's optimiser, and none of XLA's own.
CHOICES["jax_disable_most_optimizations"] = CHOICES["jax_platforms"] == "cpu"
for name, value in CHOICES.items():
    os.environ[name.upper()] = str(value)  # Child processes read these.
    jax.config.update(name, value)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """One cache for every worker and child process, so that each program is compiled once."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["ASCJAX_CACHE_DIR"] = str(folder)
    cache_compilations(folder)
    return folder


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("ASCJAX_TEST_DATA"):
        pytest.skip("ASCJAX_TEST_DATA is not set")
    return Path(os.environ["ASCJAX_TEST_DATA"]).absolute()


@pytest.fixture
def yamnet(real_data, monkeypatch):
    """The path of Google's file, which ascjax then finds without a download."""
    monkeypatch.setenv("ASCJAX_WEIGHTS_DIR", str(real_data / "yamnet"))
    if not (path := real_data / "yamnet/yamnet.tflite").is_file():
        pytest.skip("the test data has no yamnet.tflite")
    return path


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data") / "tones")


@pytest.fixture(scope="session")
def trained(tones, tmp_path_factory):
    """The workdir of a tiny fusion model that has learned the tones."""
    import ascjax

    workdir = tmp_path_factory.mktemp("run")
    ascjax.train(tiny(), tones, workdir)
    return workdir


@pytest.fixture
def own_registry(monkeypatch):
    """What a test registers is forgotten after it."""
    copies = {kind: dict(components.registered(kind)) for kind in components.SECTIONS}
    monkeypatch.setattr(components, "_registry", copies)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
