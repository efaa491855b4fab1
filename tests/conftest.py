import gc
import logging
import os
import sys
from pathlib import Path

import pytest
import torch

from lockstep.tools.core.registry import BUILT_IN
from tests.launch import preload


def pytest_configure():
    """A CPU's rounding goes by its threads. With one everywhere, shared runs do not depend on the order."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The garbage collector would take a third of the time that importing the tests takes."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that the quick ones let the workers end together."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    """Spare each rank its imports. Test files stay out: some import onnxruntime, which starts a thread."""
    preload(*(name for name in sys.modules if name.startswith("lockstep.")))
    preload(*(f"lockstep.tools.families.{place.partition(':')[0]}" for place in BUILT_IN.values()))
    preload("lockstep.tools.core.pictures", "tests.executor.toy", "tests.tools.runs")
    preload("chardet", "filelock", "num2words", "pandas")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests, and the processes they start, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCKSTEP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Spare a file's garbage collections the million objects that the imports before it have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def default_log_levels():
    """A command that has run in this process leaves its level behind, and `caplog` would get more."""
    logging.getLogger().setLevel(logging.WARNING)
    logging.getLogger("lockstep").setLevel(logging.NOTSET)


@pytest.fixture
def two_threads():
    """For the tests of what must also hold when torch has several threads."""
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def _path_from(variable, what):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to {what}")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def test_data():
    return _path_from("LOCKSTEP_TEST_DATA", "a folder with digits/ and campplus/")


@pytest.fixture(scope="session")
def campplus_weights():
    return _path_from("LOCKSTEP_TEST_CAMPPLUS", "the file campplus_cn_en_common.pt")
