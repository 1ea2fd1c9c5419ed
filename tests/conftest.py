import gc
import os
import sys

import pytest
from hypothesis import settings

pytest_plugins = ["support.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection searches all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def compile_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def private_files(tmp_path, compile_cache, monkeypatch):
    """No test reads or writes the user's database, table or cache."""
    monkeypatch.setenv("TUNEGEN_DB", os.fspath(tmp_path / "user.db"))
    monkeypatch.setenv("TUNEGEN_CACHE", os.fspath(compile_cache))
    monkeypatch.delenv("TUNEGEN_TABLE", raising=False)
    monkeypatch.delenv("TUNEGEN_WORKLOAD", raising=False)
    yield
    if catalog := sys.modules.get("tunegen.winners.catalog"):
        catalog.use_table(None)
