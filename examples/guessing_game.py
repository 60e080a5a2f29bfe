"""An environment of several turns: find a number from hints of higher and lower."""

import re

from rlvr_lightning.environments import Environment, Score


def last_number(reply):
    numbers = re.findall(r"\b[0-9]{1,3}\b", reply)
    return int(numbers[-1]) if numbers else None


class GuessingGame(Environment):
    max_turns = 4

    def make_task(self, rng):
        low = rng.randint(1, 80)
        return {"low": low, "high": low + 9, "secret": low + rng.randrange(10)}

    def start(self, task):
        return [{"role": "user", "content": f"Guess my number, from {task['low']} to {task['high']}."}]

    def respond(self, task, replies):
        guess = last_number(replies[-1])
        if guess is None:
            return "Reply with a number."
        if guess == task["secret"]:
            return None  # the episode is over
        return "Higher." if guess < task["secret"] else "Lower."

    def score(self, task, replies):
        guess = last_number(replies[-1])
        found = guess == task["secret"]
        near = 0 if guess is None else 0.5 / (1 + abs(guess - task["secret"]))  # so that rewards differ from the start
        return Score(1.0 if found else near, {"accuracy": found, "turns": len(replies)})
