"""More ways to ask for IFEval's kinds of rule. A checker has one wording, and people have many."""

from typing import Any

from rlvr_lightning.environments.rewards.ready_made.ifeval import checker_of

WORDINGS = {  # the fields are the rule's arguments
    "change_case:capital_word_frequency": (
        "Have {capital_relation} {capital_frequency} words in all caps.",
        "The number of words written entirely in capital letters must be {capital_relation} {capital_frequency}.",
    ),
    "change_case:english_capital": (
        "Reply in English, with every letter a capital letter.",
        "Write it all in capital letters, with nothing in lowercase.",
        "I want the answer in English and in all caps.",
    ),
    "change_case:english_lowercase": (
        "Reply in English, with lowercase letters only.",
        "Keep all of it in lowercase, with no capital letter anywhere.",
        "I want the answer in English and in lower case.",
    ),
    "combination:repeat_prompt": (
        "Begin by repeating the request above word for word, without this sentence, and then answer it.",
    ),
    "combination:two_responses": (
        "I would like exactly two versions, with six asterisks between them: ******",
        "Answer in two different ways, and put ****** between the two.",
    ),
    "detectable_content:number_placeholders": (
        "Leave at least {num_placeholders} placeholders in square brackets for me to fill in, like [date].",
        "Put in {num_placeholders} or more placeholders, such as [name].",
    ),
    "detectable_content:postscript": (
        "Close with a postscript that begins with {postscript_marker}",
        'Add a "{postscript_marker}" at the bottom.',
    ),
    "detectable_format:json_format": (
        "Reply with valid JSON and nothing else.",
        "All of your output has to be one JSON block.",
    ),
    "detectable_format:number_bullet_lists": (
        "Write exactly {num_bullets} bullet points, and begin each with *.",
        "I need it as {num_bullets} markdown bullets, no more and no fewer, like:\n* One thing",
    ),
    "detectable_format:number_highlighted_sections": (
        "Highlight {num_highlights} or more phrases with asterisks, *like this*.",
        "Use markdown to put at least {num_highlights} parts in italics, as in *key idea*.",
    ),
    "detectable_format:title": (
        "Give it a title between double angle brackets, like <<A Day Out>>.",
        "It needs a title in the form <<title>>.",
    ),
    "keywords:existence": (
        "Be sure to use the words {keywords}.",
        "Mention {keywords} somewhere.",
    ),
    "keywords:forbidden_words": (
        "Avoid the words {forbidden_words}.",
        "The words {forbidden_words} must not appear.",
    ),
    "keywords:frequency": (
        'Use the word "{keyword}" {relation} {frequency} times.',
        'Say "{keyword}" {relation} {frequency} times.',
    ),
    "keywords:letter_frequency": ('Use the letter "{letter}" {let_relation} {let_frequency} times.',),
    "length_constraints:number_paragraphs": (
        "Split it into exactly {num_paragraphs} parts, with *** between them.",
        "Write {num_paragraphs} paragraphs, and put a line of *** between each and the next.",
    ),
    "length_constraints:number_sentences": (
        "Write {relation} {num_sentences} sentences.",
        "It should be {relation} {num_sentences} sentences long.",
    ),
    "length_constraints:number_words": (
        "Write {relation} {num_words} words.",
        "It should be {relation} {num_words} words long.",
    ),
    "punctuation:no_comma": (
        "No commas, please.",
        "Write it without a single comma.",
        "Leave out all commas.",
    ),
    "startend:end_checker": (
        'End with the exact words "{end_phrase}", and add nothing after them.',
        "The last sentence has to be: {end_phrase}",
    ),
    "startend:quotation": (
        'Put all of your reply inside double quotes, "like this".',
        "Begin and end with a double quotation mark.",
    ),
}


def wordings(kind: str, arguments: dict[str, Any]) -> list[str]:
    """The checker's own wording of a rule, and ours."""
    fields = {name: _quoted(value) if isinstance(value, list) else value for name, value in arguments.items()}
    ours = [each.format(**fields) for each in WORDINGS.get(kind, ())]
    return [checker_of(kind).build_description(**arguments), *ours]


def _quoted(words: list[str]) -> str:
    return " and ".join(f'"{word}"' for word in words)
