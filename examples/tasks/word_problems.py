"""Writes arithmetic word problems for `hf-specgen train diversed` and `hf-specgen bench --reward exact`.

python examples/tasks/word_problems.py FOLDER
"""

import argparse
import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path

SYSTEM = "Answer in one sentence."
NAMES = "Ada Ben Carla Dev Emma Farid Grace Hugo Ines Jack Kim Leo Maya Noah Olga Paul Rosa Sam Tara Victor".split()
THINGS = "apples books pencils marbles stickers coins cards eggs stamps shells cookies balloons".split()
Problem = tuple[str, int]
Kind = Callable[[str, str, random.Random], Problem]


def gain(name: str, things: str, rng: random.Random) -> Problem:
    first, more, verb = rng.randint(5, 40), rng.randint(2, 19), rng.choice(["buys", "finds", "gets"])
    return f"{name} has {first} {things} and {verb} {more} more. How many does {name} have now?", first + more


def loss(name: str, things: str, rng: random.Random) -> Problem:
    left, gone, verb = rng.randint(3, 30), rng.randint(2, 12), rng.choice(["loses", "sells", "gives away"])
    return f"{name} has {left + gone} {things} and {verb} {gone}. How many are left?", left


def boxes(name: str, things: str, rng: random.Random) -> Problem:
    count, each, box = rng.randint(2, 9), rng.randint(2, 12), rng.choice(["boxes", "bags"])
    return f"{name} has {count} {box} with {each} {things} each. How many {things} is that?", count * each


def shares(name: str, things: str, rng: random.Random) -> Problem:
    friends, each = rng.randint(2, 6), rng.randint(2, 10)
    return f"{name} splits {friends * each} {things} among {friends} friends. How many does each get?", each


def ages(name: str, things: str, rng: random.Random) -> Problem:
    age, years = rng.randint(6, 45), rng.randint(2, 15)
    return f"{name} is {age} years old. How old will {name} be in {years} years?", age + years


def prices(name: str, things: str, rng: random.Random) -> Problem:
    price, count = rng.randint(2, 12), rng.randint(2, 9)
    return f"A ticket costs {price} dollars. How much does {name} pay for {count} tickets?", price * count


def pages(name: str, things: str, rng: random.Random) -> Problem:
    read, left = rng.randint(5, 30), rng.randint(5, 40)
    return f"A story has {read + left} pages, and {name} has read {read}. How many pages remain?", left


def walks(name: str, things: str, rng: random.Random) -> Problem:
    first, second = rng.randint(2, 25), rng.randint(2, 25)
    return f"{name} walked {first} km on Monday and {second} km on Tuesday. How far is that in all?", first + second


def compares(name: str, things: str, rng: random.Random) -> Problem:
    fewer, more = rng.randint(3, 25), rng.randint(2, 15)
    return f"{name} has {fewer + more} {things}, and a friend has {fewer}. How many more does {name} have?", more


# Each file's size and kinds. The last two hold kinds that training never sees.
FILES = {
    "held_out": (200, [gain, loss, boxes]),
    "training": (1000, [gain, loss, boxes]),
    "sharing": (96, [shares]),
    "unseen": (500, [ages, prices, pages, walks, compares]),
}


def draw(kinds: Sequence[Kind], rng: random.Random) -> Problem:
    return rng.choice(kinds)(rng.choice(NAMES), rng.choice(THINGS), rng)


def problems_by_file() -> dict[str, list[Problem]]:
    """Always the same problems, and no question twice."""
    rng, seen = random.Random(0), set()
    files: dict[str, list[Problem]] = {file: [] for file in FILES}
    for file, (count, kinds) in FILES.items():
        while len(files[file]) < count:
            question, answer = draw(kinds, rng)
            if question not in seen:
                seen.add(question)
                files[file].append((question, answer))
    return files


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Write training.jsonl, held_out.jsonl, sharing.jsonl and unseen.jsonl."
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if taken := [path for name in FILES if (path := folder / f"{name}.jsonl").exists()]:
        parser.error(f"{taken[0]} exists: choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for file, problems in problems_by_file().items():
        rows = ({"system": SYSTEM, "prompt": question, "answer": answer} for question, answer in problems)
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
