"""Random requests for the fake engine, and whether their replies are right.

Workers have one of two sets of weights: one writes small letters, and the other capitals.
"""

from dataclasses import dataclass
from itertools import product
from string import ascii_lowercase

from tests.fake_engine.fake_engine import expected_text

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
        """Says whether the reply is right, and all from one set of weights.

        `alphabets` gathers the alphabet of each fingerprint, which must always be the same.
        """
        choices = list(product(self.prompts, range(self.seed, self.seed + self.n)))
        if sorted(reply.texts) != list(range(len(choices))):
            return False
        if text := "".join(reply.texts.values()):
            alphabets.setdefault(reply.fingerprint, "a" if text[0].islower() else "A")
        candidates = alphabets.get(reply.fingerprint, "aA")
        return any(self._is_written_in(alphabet, reply, choices) for alphabet in candidates)

    def _is_written_in(self, alphabet, reply, choices):
        completion_tokens = 0
        for index, (prompt, seed) in enumerate(choices):
            written = expected_text(prompt, self.length, seed, alphabet)
            # All of a request's stop strings have one length, so the first to start is also the first to end.
            matches = [(written.index(stop), len(stop)) for stop in self.stops if stop in written]
            text_length, stop_length = min(matches, default=(self.length, 0))
            if reply.texts[index] != written[:text_length]:
                return False
            completion_tokens += text_length + stop_length
        prompt_tokens = sum(map(len, self.prompts))
        return (reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) == (prompt_tokens, completion_tokens)
