"""Two tools, and a task that needs both. shop.yaml trains on it."""

from rlvr_lightning.environments import ToolEnvironment, call_text

PRICES = {"apple": 3, "bread": 12, "cheese": 47, "honey": 85, "jam": 29, "milk": 14, "rice": 21, "tea": 63}


def price(item: str) -> int:
    """The price of one item, in cents.

    Args:
        item: Such as apple.
    """
    return PRICES[item]


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return a * b


class Shop(ToolEnvironment):
    tools = [price, multiply]
    max_turns = 3

    def make_task(self, rng):
        return {"item": rng.choice(list(PRICES)), "count": rng.randrange(11, 1000)}

    def start(self, task):
        return [{"role": "user", "content": f"I buy {task['count']} packs of {task['item']}. What do I pay?"}]

    def score(self, task, replies):
        return float(replies[-1].strip() == str(task["count"] * PRICES[task["item"]]))

    def solve(self, task, replies, rng):
        """A teacher's next reply, for the few examples that show the model how to call."""
        cents = PRICES[task["item"]]
        calls = [call_text("price", item=task["item"]), call_text("multiply", a=task["count"], b=cents)]
        return [*calls, str(task["count"] * cents)][len(replies)]
