"""Uploading a drafter."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError

from .card import CARD
from .contents import Contents, TargetIdentity
from .destination import check_replaceable
from .folder import drafter_files


def push_drafter(
    contents: Contents,
    target: TargetIdentity,
    repo_id: str,
    private: bool | None,
    token: str | bool | None,
    revision: str | None,
    commit_message: str,
    overwrite: bool,
    create_pr: bool,
) -> str:
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and not api.model_info(repo_id).private:
        raise ValueError(f"{repo_id!r} exists and is public: make it private on the Hub, or choose another name.")
    if revision is not None and not revision.startswith("refs/pr/"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)

    def existing(name: str) -> Path | None:
        try:
            return Path(api.hf_hub_download(repo_id, name, revision=revision))
        except RemoteEntryNotFoundError:
            return None

    check_replaceable(repo_id, existing, overwrite)
    card = existing(CARD)
    files = drafter_files(contents, target, repo_id, None if card is None else card.read_bytes())
    try:
        files[CARD] = files[CARD].decode("utf-8-sig").encode()
    except UnicodeDecodeError:  # the Hub's client uploads only UTF-8 cards, so this one stays as it is
        del files[CARD]
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    commit = api.create_commit(
        repo_id, additions, commit_message=commit_message, revision=revision, create_pr=create_pr
    )
    return commit.commit_url
