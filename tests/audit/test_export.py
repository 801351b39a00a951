import shutil

import duckdb
import pytest

from pipeline.audit.export import export
from pipeline.audit.replay import Replay, Window
from pipeline.model.base import InputError
from tests.conftest import FIXTURES


def ids(folder):
    return sorted(duckdb.sql(f"SELECT id FROM '{folder}/decision.parquet'").fetchall())


def up_to_half(data):
    replay = Replay(data)
    replay.extents = {file: last // 2 for file, last in replay.extents.items()}
    return replay


def test_a_second_export_adds_only_what_is_new_even_after_one_was_cut_off(demo, tmp_path):
    whole = export(Replay(demo.data), tmp_path / "whole")
    first = export(up_to_half(demo.data), parts := tmp_path / "parts")
    progress = (parts / "export.json").read_bytes()
    export(Replay(demo.data), parts)
    (parts / "export.json").write_bytes(progress)
    second = export(Replay(demo.data), parts)
    assert 0 < second["decision"] == whole["decision"] - first["decision"] < whole["decision"]
    assert set(export(Replay(demo.data), parts).values()) == {0}
    assert ids(parts) == ids(tmp_path / "whole")


def test_an_export_is_not_mixed_with_another(demo, tmp_path):
    other = shutil.copytree(FIXTURES / "formats" / "audit-v1", tmp_path / "other")
    export(Replay(other), folder := tmp_path / "out")
    before = ids(folder)
    with pytest.raises(InputError, match="another audit directory"):
        export(Replay(demo.data), folder)
    with pytest.raises(InputError, match="a folder of its own"):
        export(Replay(other, Window(cluster="ml")), folder)
    assert ids(folder) == before
