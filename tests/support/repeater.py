"""A user's own drafter. The pickle from release 0.1 names this module."""

from itertools import pairwise

import hf_specgen


class Repeater(hf_specgen.NextTokenDrafter):
    def suggest(self, tokens):
        return {after: 0.5 for token, after in pairwise(tokens) if token == tokens[-1]}
