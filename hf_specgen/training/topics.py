"""How self-written prompts begin. Left to itself, a chat model invents only small talk and general questions."""

import random
import re
from collections.abc import Sequence

LANGUAGES = {
    "German": ("Die", "Der", "Das", "Ein", "Wir", "Nach", "Am", "Es ist", "Seit", "In der"),
    "French": ("Le", "La", "Les", "Nous", "Il y a", "Dans"),
    "Spanish": ("El", "La", "Los", "Cuando", "En la"),
}
NAMES = (
    "A shop",
    "A farmer",
    "Maria",
    "Tom",
    "A school",
    "Each box",
    "Sam has",
    "There are",
    "If a train",
    "Lena buys",
)
# Each kind has a weight, and openings that the model goes on from.
OPENINGS: dict[str, tuple[int, Sequence[str]]] = {
    "chat": (4, ("", "", "", "Explain", "Describe", "Imagine that you are", "Suggest", "Compare", "Draft")),
    "facts": (3, ("Who", "Who was the", "When did", "Where is", "Where did", "What is the", "Which", "How many")),
    "articles": (
        3,
        (
            "Write a news report about",
            "Write an encyclopedia entry on",
            "Write a short biography of",
            "Tell the history of",
            "Write a story about",
            "Write a sports report on",
        ),
    ),
    "code": (
        2,
        ("Write a Python function that", "Write a program that", "Fix this code:\n\ndef", "In JavaScript, how"),
    ),
    "maths": (3, (*NAMES, "Solve", "Find the", "What is the probability")),
    "translation": (
        2,
        [
            f"{request.format(language)} {word}"
            for request in ("Translate this {} into English:", "Put this {} text into English:", "From {} to English:")
            for language, words in LANGUAGES.items()
            for word in words
        ],
    ),
}
# Tasks on a passage, for which the model's earlier answers serve.
SUMMARIES = (
    "Summarize this text.\n\n{passage}",
    "Give a short summary: {passage}",
    "{passage}\n\nWhat are the main points?",
    "Sum up the following in a few sentences. {passage}",
    "Rewrite this more simply:\n\n{passage}",
)
QUESTIONS = (
    "{passage}\n\n{question}",
    "Use this text to answer.\n\n{passage}\n\nQuestion: {question}",
    "{question}\n\nContext: {passage}",
)


def draw_opening(chance: random.Random) -> tuple[str, str]:
    """A kind of prompt, and its first words."""
    kind = chance.choices(list(OPENINGS), [weight for weight, _ in OPENINGS.values()])[0]
    return kind, chance.choice(OPENINGS[kind][1])


def draw_follow_up(chance: random.Random, written: Sequence[tuple[str, str, str]]) -> str:
    """A summary, a question on a passage, or a translation. `written` holds kinds, prompts and their answers."""
    prose = [one for one in written if one[0] in ("articles", "facts", "chat")] or list(written)
    chosen = chance.sample(prose, min(chance.randint(1, 3), len(prose)))
    passage, draw = "\n".join(answer for _, _, answer in chosen), chance.random()
    if draw < 0.45:
        return chance.choice(SUMMARIES).format(passage=passage)
    if draw < 0.9:
        return chance.choice(QUESTIONS).format(passage=passage, question=chance.choice(chosen)[1])
    sentence = chance.choice(re.split(r"(?<=[.!?])\s", passage))
    return f"Translate into {chance.choice(list(LANGUAGES))}: {sentence}"
