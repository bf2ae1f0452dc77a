"""SPECTRE (SGLang, pull request 22272): a shared drafter goes on as if all its drafts will be accepted."""

from typing import Any

from ..remote import RemoteDrafter
from ..remote.ahead import AheadProposer

CONTEXT = 2048  # tokens of a prompt that it reads by default, since other users wait meanwhile


class SpectreProposer(AheadProposer):
    def fan_out(self, drafts: int) -> tuple[int, ...]:
        return *[0] * drafts, 1


class SpectreDrafter(RemoteDrafter):
    proposer_kind = SpectreProposer

    def __init__(self, *arguments: Any, context: int | None = CONTEXT, **options: Any) -> None:
        super().__init__(*arguments, context=context, **options)  # type: ignore[misc]
