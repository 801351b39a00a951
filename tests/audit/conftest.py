import shutil

import pytest

from tests.conftest import fleetscale


@pytest.fixture(scope="session")
def stored_story(story, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored") / "data"
    printed = fleetscale("run", *story, "--data", folder, "--file-size", "8Ki", "-o", "json").stdout
    (folder.parent / "printed").write_text(printed)
    return folder


@pytest.fixture
def data(stored_story, tmp_path):
    return shutil.copytree(stored_story, tmp_path / "data")
