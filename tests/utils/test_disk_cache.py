import pytest

from hf_specgen.utils import disk_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_SPECGEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def recall(key, value):
    return disk_cache.remembered("test", key, lambda: [value], valid=lambda stored: len(stored) == 1)


def test_each_key_is_measured_once(folder):
    assert [recall("a", 1), recall("a", 2), recall("b", 3)] == [[1], [1], [3]]


@pytest.mark.parametrize("content", [b"", b"[1", b"7", b"[1, 2]", b"\xff", pytest.param(b"[" * 10**5, id="deep")])
def test_a_damaged_file_is_measured_again(folder, content):
    recall("a", 1)
    (file,) = folder.iterdir()
    file.write_bytes(content)
    assert [recall("a", 2), recall("a", 3)] == [[2], [2]]


def test_a_folder_that_cannot_be_made_is_no_error(folder):
    folder.write_text("in the way")
    assert [recall("a", 1), recall("a", 2)] == [[1], [2]]
