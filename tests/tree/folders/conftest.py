import pytest

from tests.support.folders import Folders


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "root").mkdir()
    return root


@pytest.fixture
def tree(root, engine):
    return Folders(root, engine)
