"""Long documents with things to find in them, made up from a seed so that no model has seen them."""

import random
from dataclasses import dataclass
from typing import NamedTuple

from quantkit.formats.tokenizer import Tokenizer

TASKS = ("retrieval", "multi-key", "classification")
DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
SHORTEST = 1024
LOCKERS, EXAMPLES, QUESTIONS = 3, 4, 2  # at each depth

PLACES = "harbour", "mill", "school", "orchard", "market", "bridge", "chapel", "station", "quarry", "meadow"
PEOPLE = "A baker", "The ferryman", "Two students", "An old teacher", "The doctor", "A stranger", "Some children"
DEEDS = "walked past", "waited near", "talked about", "painted", "asked the way to", "hurried away from", "sat behind"
TIMES = "at dawn", "after the rain", "on market day", "before supper", "all winter", "once more", "in the dark"
SECRETS = (
    "vault's combination",
    "ship's radio frequency",
    "winning lottery number",
    "castle's password",
    "train's serial number",
)
CLASSES = (
    ("dog", "cat", "horse", "lion", "rabbit", "tiger", "sheep", "wolf"),
    ("apple", "banana", "pear", "grape", "mango", "peach", "cherry", "plum"),
    ("France", "Japan", "Brazil", "Egypt", "Canada", "India", "Spain", "Norway"),
    ("red", "blue", "green", "yellow", "purple", "brown", "pink", "grey"),
    ("piano", "violin", "guitar", "flute", "trumpet", "drum", "cello", "harp"),
)


class Question(NamedTuple):
    task: str
    depth: float
    opening: str
    answer: str


@dataclass(frozen=True)
class Haystack:
    tokens: list[int]
    questions: list[Question]
    least_length: int  # of the facts alone, with a question


def haystack(tokenizer: Tokenizer, length: int, seed: int) -> Haystack:
    """With any one question, it has a little under `length` tokens.

    At each depth lie a fact of a kind that occurs once, a few of many alike, and the examples of one class.
    """
    noise, facts, questions = random.Random(seed * 2**32 + length), list[list[int]](), list[Question]()
    lockers = iter(noise.sample(range(100, 1000), LOCKERS * len(DEPTHS)))
    shuffled = (noise.sample(own, len(own)) for own in (SECRETS, CLASSES, "ABCDE"))
    for depth, secret, words, label in zip(DEPTHS, *shuffled, strict=True):
        keys = [f"The {secret} is", *(f"The code of locker {next(lockers)} is" for _ in range(LOCKERS))]
        pairs = [(key, f" {noise.randrange(10**4, 10**5)}") for key in keys]
        members = [(f'The word "{word}" belongs to group', f" {label}") for word in noise.sample(words, len(words))]
        asked = pairs[:1], pairs[1 : 1 + QUESTIONS], members[EXAMPLES : EXAMPLES + QUESTIONS]
        questions += [Question(task, depth, *pair) for task, own in zip(TASKS, asked, strict=True) for pair in own]
        stated = noise.sample(pairs + members[:EXAMPLES], len(pairs) + EXAMPLES)
        facts.append(tokenizer.encode_piece("".join(f"{key}{value}.\n" for key, value in stated)))
    room = length - max(len(tokenizer.encode_piece(own.opening + own.answer)) for own in questions)
    tokens = tokenizer.encode("Notes from a small town. Remember the numbers and the groups.\n")
    filler, written = room - len(tokens) - sum(map(len, facts)), 0
    for depth, own in zip((*DEPTHS, 1.0), (*facts, []), strict=True):
        while written + len(line := tokenizer.encode_piece(_sentence(noise))) <= depth * filler:
            tokens += line
            written += len(line)
        tokens += own
    return Haystack(tokens, questions, length - filler)


def _sentence(noise: random.Random) -> str:
    return "{} {} the {} {}.\n".format(*map(noise.choice, (PEOPLE, DEEDS, PLACES, TIMES)))
