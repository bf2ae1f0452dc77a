"""Carrying tokens between the target's vocabulary and a draft model's."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...hf.config import text_config, token_set
from ...hf.pretrained import load_tokenizer


class Vocabulary(ABC):
    @abstractmethod
    def to_draft(self, token: int) -> list[int]:
        """At least one token."""

    @abstractmethod
    def to_target(self, token: int) -> int | None: ...

    @abstractmethod
    def logits_for_target(self, logits: Tensor) -> Tensor: ...

    def spelled(self, tokens: list[int]) -> list[int]:
        return [piece for token in tokens for piece in self.to_draft(token)]


class SharedVocabulary(Vocabulary):
    """One tokenizer, though either model may have padded its vocabulary."""

    def __init__(self, target_size: int, draft_size: int) -> None:
        self._size = min(target_size, draft_size)

    @property
    def size(self) -> int:
        return self._size  # under this name in pickles

    def to_draft(self, token: int) -> list[int]:
        return [token if 0 <= token < self.size else 0]

    def to_target(self, token: int) -> int | None:
        return token if token < self.size else None

    def logits_for_target(self, logits: Tensor) -> Tensor:
        return logits[:, : self.size]


class TranslatedVocabulary(Vocabulary):
    """Two tokenizers, matched token by token through their text.

    Re-tokenising the whole text could change tokens that the draft model has already read, and
    would not work on trees.
    """

    def __init__(self, tokenizer: Any, draft_tokenizer: Any, target_size: int, draft_size: int) -> None:
        self._target, self._draft = _Spelling(tokenizer, target_size), _Spelling(draft_tokenizer, draft_size)

    def to_draft(self, token: int) -> list[int]:
        return self._draft.spell(self._target.text_of(token)) or [0]

    def to_target(self, token: int) -> int | None:
        return next(iter(self._target.spell(self._draft.text_of(token))), None)

    def logits_for_target(self, logits: Tensor) -> Tensor:
        """Each token's probability goes to the first piece of its text."""
        size, places = self._target.size, self._places.to(logits.device)
        probs = logits[:, : len(places)].float().softmax(dim=-1)
        return probs.new_zeros(len(probs), size + 1).index_add_(1, places, probs)[:, :size].log()

    @cached_property
    def _places(self) -> Tensor:
        """One past the last for the tokens that the target cannot spell."""
        tokens = map(self.to_target, range(self._draft.size))
        return torch.tensor([self._target.size if token is None else token for token in tokens])


class TokenIds(NamedTuple):
    """What a model's config says of its vocabulary."""

    size: int
    ends: set[int]

    @classmethod
    def of(cls, model: Any) -> "TokenIds":
        config = text_config(model)
        return cls(config.vocab_size, token_set(getattr(config, "eos_token_id", None)))

    def look_like(self, other: "TokenIds") -> bool:
        """Sizes also differ when one model pads its vocabulary, but then the end tokens agree."""
        return self.size == other.size or not (self.ends and other.ends) or bool(self.ends & other.ends)


def vocabulary_between(
    model: Any, draft_model: Any, tokenizer: Any, draft_tokenizer: Any, hub: dict[str, Any]
) -> Vocabulary:
    """A tokenizer that is needed but not given is loaded by its model's name, the draft model's with `hub`."""
    if draft_model.config.is_encoder_decoder and not (
        model.config.is_encoder_decoder and model.main_input_name == draft_model.main_input_name
    ):
        raise ValueError(
            "An encoder-decoder model can only draft for another that takes the same inputs: use a decoder-only one."
        )
    own, other = TokenIds.of(model), TokenIds.of(draft_model)
    sizes = own.size, other.size
    if draft_tokenizer is None and own.look_like(other):
        return SharedVocabulary(*sizes)
    tokenizer = _tokenizer_of(model, {}) if tokenizer is None else tokenizer
    draft_tokenizer = _tokenizer_of(draft_model, hub) if draft_tokenizer is None else draft_tokenizer
    if tokenizer.get_vocab() == draft_tokenizer.get_vocab():
        return SharedVocabulary(*sizes)
    if draft_model.config.is_encoder_decoder:
        raise ValueError("An encoder-decoder draft model must share the target's tokenizer: choose one of its family.")
    return TranslatedVocabulary(tokenizer, draft_tokenizer, *sizes)


def _tokenizer_of(model: Any, hub: dict[str, Any]) -> Any:
    try:
        return load_tokenizer(model.name_or_path, **hub)
    except OSError as error:
        raise ValueError(
            "The two models have different vocabularies: pass `tokenizer` and `assistant_tokenizer` to `load_drafter`."
        ) from error


class _Spelling:
    def __init__(self, tokenizer: Any, size: int) -> None:
        # Decoded after another token, because SentencePiece drops a leading space.
        anchor = tokenizer.encode("a", add_special_tokens=False)
        pairs = [anchor, *([*anchor, token] for token in range(min(size, len(tokenizer))))]
        prefix, *texts = tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        self._texts = [text[len(prefix) :] for text in texts]
        self.size = len(self._texts)
        self._tokens = {text: token for token, text in enumerate(self._texts) if text}

    def text_of(self, token: int) -> str:
        return self._texts[token] if 0 <= token < len(self._texts) else ""

    def spell(self, text: str) -> list[int]:
        """Longest tokens first. Characters without a token are left out."""
        tokens = []
        while text:
            end = next((end for end in range(len(text), 0, -1) if text[:end] in self._tokens), 0)
            if end:
                tokens.append(self._tokens[text[:end]])
            text = text[max(end, 1) :]
        return tokens
