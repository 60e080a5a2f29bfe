"""Names and values as they come from a spreadsheet."""


def column_name(header: str) -> str:
    """` Ground Truth ` becomes `ground_truth`, which a reward function can take as an argument."""
    return "_".join(header.replace("-", " ").lower().split())
