"""Two tools, for shop.yaml."""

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
