import pytest
import zarr

from tests.support.staging import Saver


@pytest.fixture
def root(tmp_path):
    zarr.create_group(tmp_path / "root")
    return tmp_path / "root"


@pytest.fixture
def saver(root, engine):
    return Saver(root, engine)
