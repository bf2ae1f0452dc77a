"""Follows the grammar of xgrammar's own logits processor, on states of ours. That processor is never touched."""

import sys
from dataclasses import dataclass
from typing import Any

from ..core.constraint import Legal
from .matcher import unpacked

LONGEST_TOKEN = 32  # bytes that are tried when forced text is spelled
_spellings: dict[str, dict[bytes, int]] = {}  # by vocabulary, since reading one takes a while


def is_xgrammar(processor: Any) -> bool:
    module = sys.modules.get("xgrammar.contrib.hf")
    return module is not None and isinstance(processor, module.LogitsProcessor)


@dataclass(frozen=True)
class XGrammarMatcher:
    state: Any
    size: int
    spellings: dict[bytes, int]

    @classmethod
    def of(cls, processor: Any, row: int) -> "XGrammarMatcher | None":
        """None for a release of xgrammar that cannot copy a state."""
        import xgrammar

        if not hasattr(xgrammar.GrammarMatcher, "fork"):
            return None
        grammar = processor.compiled_grammars[row % len(processor.compiled_grammars)]
        vocabulary = grammar.tokenizer_info
        return cls(xgrammar.GrammarMatcher(grammar), vocabulary.vocab_size, _spellings_of(vocabulary))

    def after(self, token: int) -> "XGrammarMatcher | None":
        state = self.state.fork()
        goes_on = 0 <= token < self.size and state.accept_token(token) and not state.is_terminated()
        return XGrammarMatcher(state, self.size, self.spellings) if goes_on else None

    def legal(self) -> Legal:
        """xgrammar allows every spelling of forced text. A model mostly takes the longest token."""
        import xgrammar

        bitmask = xgrammar.allocate_token_bitmask(1, self.size)
        self.state.fill_next_token_bitmask(bitmask)
        legal = Legal.of(unpacked(bitmask.numpy())[: self.size])
        try:
            forced = self.state.find_jump_forward_string().encode()[:LONGEST_TOKEN]
        except (UnicodeError, RuntimeError):  # it starts or ends inside a character
            return legal
        starts = (self.spellings.get(forced[:end], -1) for end in range(len(forced), 0, -1))
        longest = next(filter(legal.allows, starts), None)
        # A token that spells all the forced text may lose to one that goes on into the free text.
        return legal if longest is None or longest == self.spellings.get(forced) else legal._replace(expected=longest)


def _spellings_of(vocabulary: Any) -> dict[bytes, int]:
    """Vocabularies are told apart by their sizes and special tokens. A mix-up could only make drafts worse."""
    if (key := vocabulary.dump_metadata()) not in _spellings:
        _spellings[key] = {text: token for token, text in enumerate(vocabulary.decoded_vocab)}
    return _spellings[key]
