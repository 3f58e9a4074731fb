import os
import sys
from importlib.util import find_spec

import pytest
import torch
from harness import BACKENDS, DEVICES, WHY_NO_VULKAN, use_backend, use_device, vulkan
from hypothesis import HealthCheck, settings
from sampling import is_worth_repeating, one_of_each_other, quick_sample

# FLASH_EXT_EXAMPLES turns the seeded property tests into a long, random search.
EXAMPLES = os.environ.get("FLASH_EXT_EXAMPLES")
REQUIRES_VULKAN = bool(os.environ.get("FLASH_EXT_REQUIRE_VULKAN"))  # CI must not pass by skipping

collect_ignore = ["vulkan"] * (vulkan is None and not REQUIRES_VULKAN)
collect_ignore += ["huggingface"] * (find_spec("transformers") is None and not REQUIRES_VULKAN)


def pytest_addoption(parser):
    choices = ["quick", "others", "long", "all"]
    parser.addoption("--part", choices=choices, default="all", help="see support/sampling.py")
    parser.addoption("--round", type=int, choices=range(4), help="only some of the files")


def pytest_configure(config):
    settings.register_profile(
        "project",
        max_examples=int(EXAMPLES or (12 if config.option.part in ("quick", "others") else 100)),
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def pytest_collectstart():
    settings.load_profile("project")  # for each file, since torch's test helpers load their own


def pytest_collection_modifyitems(config, items):
    sample = quick_sample(items)
    others = one_of_each_other(items, sample) if config.option.part == "others" else ()
    wanted = {
        "quick": lambda item: item in sample,
        "others": lambda item: item in others,
        "long": lambda item: item not in sample or is_worth_repeating(item),
        "all": lambda item: True,
    }[config.option.part]
    # The file that impersonates GPUs compiles the most shaders, and gets the last round to itself.
    paths = enumerate(sorted({item.path for item in items}))
    rounds = {path: 3 if path.name == "test_gpus.py" else n % 3 for n, path in paths}
    files = {path for path in rounds if config.option.round in (None, rounds[path])}
    kept = dict.fromkeys(item for item in items if item.path in files and wanted(item))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


def pytest_runtest_setup(item):
    if item.get_closest_marker("vulkan") and WHY_NO_VULKAN:
        (pytest.fail if REQUIRES_VULKAN else pytest.skip)(WHY_NO_VULKAN)
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each implementation of attention in turn. It is the device to put tensors on."""
    with use_backend(request.param) as device:
        yield device


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device, on its default kernels."""
    return use_device(request.param)


@pytest.fixture
def _no_fast_path():
    """Torch's modules are the oracle only without their fused inference path."""
    torch.backends.mha.set_fastpath_enabled(False)
    yield
    torch.backends.mha.set_fastpath_enabled(True)
