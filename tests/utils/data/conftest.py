import pytest

from hf_specgen.utils.data import read_examples


@pytest.fixture
def read(tmp_path):
    """Saves a file, and returns the messages or the text of each of its examples."""

    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [example.messages or example.text for example in read_examples(tmp_path / name)]

    return read
