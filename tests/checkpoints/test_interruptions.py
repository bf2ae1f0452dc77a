"""A save that is stopped at any step leaves the old content or the new."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import safetensors.torch
import torch

from hf_specgen import load_drafter
from hf_specgen.api.export import export_drafter
from hf_specgen.checkpoints import Contents, TargetIdentity, read_saved, save_drafter
from hf_specgen.hf.pretrained import file_finder
from hf_specgen.utils.files import write_atomically, writing
from hf_specgen.utils.staging import PENDING

from ..api.test_loading import assert_one_sentence
from ..support.disk import DISK_FULL, contents, failing, killed_states
from ..support.networks import network_drafter

FILES = ["README.md", "config.json", "drafter.safetensors", "notes.txt"]


def save(folder, number, overwrite=True):
    drafter = Contents("retrieval", {"number": torch.tensor(number)}, {"number": number})
    save_drafter(drafter, TargetIdentity("model", "shape", torch.zeros(0)), folder, overwrite)


def number_in(folder):
    if (saved := read_saved("folder", file_finder(folder))) is None:
        return None
    assert saved[0].tensors["number"] == saved[0].options["number"]
    return saved[0].options["number"]


def users_folder(folder, old):
    folder.mkdir()
    for name in ("README.md", "notes.txt"):
        (folder / name).write_text("Mine.")
    if old:
        save(folder, old)
    return folder


def assert_next_save_works(folder):
    assert (folder / "README.md").read_text().startswith("Mine.")
    save(folder, 3, overwrite=number_in(folder) is not None)
    assert (number_in(folder), sorted(os.listdir(folder)), (folder / "notes.txt").read_text()) == (3, FILES, "Mine.")


@pytest.mark.parametrize("old", [None, 1])
def test_a_kill_at_any_step(tmp_path, old):
    folder = users_folder(tmp_path / "drafter", old)
    states = killed_states(folder, lambda: save(folder, 2))
    assert list(dict.fromkeys(map(number_in, states))) == [old, 2]
    for state in states:
        assert_next_save_works(state)


@pytest.mark.parametrize("old", [None, 1])
@pytest.mark.parametrize(("error", "is_lasting"), [(KeyboardInterrupt(), False), (DISK_FULL, False), (DISK_FULL, True)])
def test_an_error_at_any_step(tmp_path, old, error, is_lasting):
    for step in count():
        folder, raised = users_folder(tmp_path / str(step), old), None
        with failing(step, error, is_lasting) as faults:
            try:
                save(folder, 2)
            except type(error) as caught:
                raised = caught
        if not faults:
            break
        assert number_in(folder) in ((old, 2) if raised else (2,))
        if isinstance(raised, OSError):
            assert str(raised).startswith(f"Cannot write '{folder}' (No space left on device): free some space")
        assert is_lasting or set(os.listdir(folder)) <= set(FILES)
        assert_next_save_works(folder)
    assert step > 10


def test_words_added_to_the_card_after_a_kill_are_kept(tmp_path):
    folder = users_folder(tmp_path / "drafter", 1)
    state = next(one for one in killed_states(folder, lambda: save(folder, 2)) if (one / PENDING).exists())
    os.utime(state / PENDING / "README.md", (0, 0))
    (state / "README.md").write_text("Written later.")
    save(state, 3)
    assert (state / "README.md").read_text().startswith("Written later.")


def test_simultaneous_saves_do_not_mix(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: save(tmp_path, number), range(20)))
    assert number_in(tmp_path) in range(20)
    assert sorted(os.listdir(tmp_path)) == FILES[:3]


def test_an_export_killed_at_any_step_loads_and_is_completed_by_the_next(llama, tmp_path):
    old, new = network_drafter("dflash", llama, taps=[2]), network_drafter("dflash", llama, taps=[1, 2])
    export_drafter(old, llama, folder := tmp_path / "export", False)
    whole = {1: contents(folder)}
    states = killed_states(folder, lambda: export_drafter(new, llama, folder, True))
    whole[2] = contents(folder)
    for state in states:
        taps = len(load_drafter(llama, state, budget=1).aux_layers)
        with pytest.raises(FileExistsError, match="earlier result"):
            export_drafter(new, llama, state, False)
        assert contents(state) == whole[taps]


def test_a_single_file_killed_at_any_step(tmp_path):
    folder = users_folder(tmp_path / "folder", None)
    states = killed_states(folder, lambda: write_atomically(folder / "notes.txt", "New."))
    assert {(state / "notes.txt").read_text() for state in states} == {"Mine."}
    assert contents(folder) == {"README.md": b"Mine.", "notes.txt": b"New."}


@pytest.mark.parametrize(
    "write",
    [
        lambda path, _: safetensors.torch.save_file({"a": torch.zeros(1)}, path),
        lambda path, _: torch.save({}, str(path)),
        lambda path, tokenizer: tokenizer.backend_tokenizer.save(str(path)),
    ],
)
def test_the_errors_of_other_libraries_name_the_users_path(tmp_path, tokenizer, write):
    with pytest.raises(OSError, match=r"^Cannot write '[^']*mine' \(") as error, writing(tmp_path / "mine"):
        write(tmp_path / "missing" / "file", tokenizer)
    assert_one_sentence(error)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES, errno.EROFS])
def test_an_error_keeps_its_number_and_type(tmp_path, code):
    cause = OSError(code, "cause")
    with pytest.raises(type(cause), match=os.strerror(code)) as error, failing(0, cause):
        write_atomically(tmp_path / "file", "")
    assert error.value.errno == code


def test_a_link_in_the_place_of_the_pending_folder_moves_nothing(tmp_path):
    elsewhere = users_folder(tmp_path / "elsewhere", None)
    folder = shutil.copytree(elsewhere, tmp_path / "drafter")
    (folder / PENDING).symlink_to(elsewhere)
    with pytest.raises(OSError, match="Cannot write"):
        save(folder, 1)
    assert sorted(os.listdir(elsewhere)) == ["README.md", "notes.txt"]
