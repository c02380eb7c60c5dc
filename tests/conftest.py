import gc
import os
import shutil
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # with a thread a core in each worker, torch spends its time waiting
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """By now torch and transformers have made a million objects, which each full collection would walk."""
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep the stores that tests prepare out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLAIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def no_tokens_from_other_tests(private_cache):
    shutil.rmtree(Path(os.environ["PLAIT_CACHE"], "plait-hints"), ignore_errors=True)
