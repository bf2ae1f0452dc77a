"""`save_pretrained` and `push_to_hub`, for drafters and ensemble heads."""

import os
from abc import ABC, abstractmethod

from .contents import Contents, TargetIdentity
from .folder import save_drafter
from .hub import push_drafter


class Savable(ABC):
    @abstractmethod
    def _to_save(self) -> tuple[Contents, TargetIdentity]: ...

    def save_pretrained(self, save_directory: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Save the current state. A drafter's tables include fragments of the texts that it has seen."""
        save_drafter(*self._to_save(), save_directory, overwrite)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | bool | None = None,
        revision: str | None = None,
        commit_message: str = "Upload with hf_specgen",
        overwrite: bool = False,
        create_pr: bool = False,
    ) -> str:
        """Upload the files of `save_pretrained` in one commit, and return its address."""
        return push_drafter(*self._to_save(), repo_id, private, token, revision, commit_message, overwrite, create_pr)
