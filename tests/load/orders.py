"""Random requests for the fake engine, and whether their replies are right.

Workers have one of two sets of weights: one writes small letters, and the other capitals.
"""

from dataclasses import dataclass
from itertools import groupby, islice, product
from string import ascii_lowercase

from tests.fake_engine.fake_engine import letters

LONGEST_PROMPT, LONGEST_REPLY = 160, 60


@dataclass
class Order:
    prompts: list[str]
    n: int
    length: int
    seed: int
    stops: list[str]
    priority: int
    stream: bool

    @classmethod
    def draw(cls, chance, count=None):
        """Of `count` prompts. Without that, one in 100 is a batch of up to 64."""
        count = count or (chance.randint(9, 64) if chance.random() < 0.01 else 1)
        length = chance.randint(1, LONGEST_REPLY if count == 1 else 8)
        stop = chance.choices(ascii_lowercase[:4], k=chance.randint(1, 2)) if chance.random() < 0.2 else []
        return cls(
            prompts=["".join(chance.choices("01", k=chance.randint(1, LONGEST_PROMPT))) for _ in range(count)],
            n=chance.choice([1, 1, 1, 1, 1, 3]) if count == 1 else 1,
            length=length,
            seed=chance.randrange(1000),
            stops=["".join(each) for each in product(*(letter + letter.upper() for letter in stop)) if each],
            priority=chance.choice([-1, 0, 0, 0, 0, 1]),
            stream=chance.random() < 0.7,
        )

    def body(self):
        sampling = {"max_tokens": self.length, "n": self.n, "seed": self.seed, "temperature": 1, "stop": self.stops}
        return {"prompt": self.prompts, "priority": self.priority, "stream": self.stream, **sampling}

    def is_answered_by(self, reply, alphabets):
        """`alphabets` is by fingerprint. Only a stream may pass from one set of weights to the other."""
        choices = list(product(self.prompts, range(self.seed, self.seed + self.n)))
        if sorted(reply.texts) != list(range(len(choices))):
            return False
        wholes = [self._with_its_stop(prompt, seed, reply.texts[i]) for i, (prompt, seed) in enumerate(choices)]
        if None in wholes:
            return False
        if not self.stream and set(map(_alphabet, "".join(reply.texts.values()))) - {alphabets[reply.fingerprint]}:
            return False
        counts = sum(map(len, self.prompts)), sum(map(len, wholes))
        return (reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) == counts

    def _with_its_stop(self, prompt, seed, text):
        """All that the engine wrote, if this text is right."""
        if any(stop in text for stop in self.stops):
            return None
        wholes = [text] if len(text) == self.length else [text + stop for stop in self.stops]
        return next((whole for whole in wholes if len(whole) <= self.length and _follows(prompt, seed, whole)), None)


def _follows(prompt, seed, text):
    tokens = prompt.encode()
    for alphabet, run in groupby(text, _alphabet):
        written = "".join(run).encode()
        if written != bytes(islice(letters(tokens, len(prompt), seed, alphabet), len(written))):
            return False
        tokens += written
    return True


def _alphabet(letter):
    return "a" if letter.islower() else "A"
