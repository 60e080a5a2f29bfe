"""Adds IFEval's kinds of rule to a request. The harness's checkers draw most of a rule's arguments."""

import random
from collections.abc import Collection
from typing import Any

from rlvr_lightning.environments.builtin.rule_wordings import wordings
from rlvr_lightning.environments.rewards.ready_made.ifeval import Rules, checker_of, global_seed, harness
from rlvr_lightning.errors import require

REPEAT = "combination:repeat_prompt"
SECTIONS = "detectable_format:multiple_sections"
LANGUAGE = "language:response_language"
LETTERS = "keywords:letter_frequency"
CAPITAL_WORDS = "change_case:capital_word_frequency"
FIRST_WORD = "length_constraints:nth_paragraph_first_word"
WORDS = "length_constraints:number_words"
SENTENCES = "length_constraints:number_sentences"
MORE_CONFLICTS = {  # which the harness's table lacks
    REPEAT: {"keywords:existence", "detectable_format:title", "punctuation:no_comma"},
    SECTIONS: {"change_case:english_capital", "change_case:english_lowercase", CAPITAL_WORDS},
    LANGUAGE: {LETTERS, CAPITAL_WORDS, FIRST_WORD},
}
# Half of the prompts that ask for a case are written in it. A small model hardly ever tries the case otherwise.
CASES = {"change_case:english_capital": str.upper, "change_case:english_lowercase": str.lower}
ENDINGS = (  # the checker has only two, which a model would learn by heart
    "Any other questions?",
    "Hope that helps.",
    "Thank you for reading.",
    "What do you think?",
    "That is all for now.",
    "Good luck with it!",
    "Shall we go on?",
    "See you next time.",
    "And there you have it.",
    "Tell me how it goes.",
    "Was that clear enough?",
    "The rest is up to you.",
)


class RuleGenerator:
    """Draws rules that one reply can follow together. `IFEvalDataModule` describes the arguments."""

    def __init__(self, held_out_rules: Collection[str] = (), max_rules: int = 3, reply_words: int = 300) -> None:
        require(max_rules >= 1, "--data.max_rules must be at least 1.")
        require(reply_words >= 40, "--data.reply_words must be at least 40.")
        for kind in held_out_rules:
            checker_of(kind)  # refuses an unknown one
        self.kinds = [kind for kind in harness().instructions_registry.INSTRUCTION_DICT if kind not in held_out_rules]
        require(set(self.kinds) - {REPEAT}, "--data.held_out_rules leaves too few kinds of rule. Name fewer.")
        self.max_rules = max_rules
        self.reply_words = reply_words

    def add_rules(self, request: str, rng: random.Random) -> dict[str, Any]:
        """A row in IFEval's layout, with `prompt`, `instruction_id_list` and `kwargs`, and also the `request`."""
        count = rng.randint(1, self.max_rules)
        rules: Rules = []
        texts = []
        for kind in rng.sample(self.kinds, len(self.kinds)):
            is_too_long = kind == REPEAT and len(request.split()) > self.reply_words // 2
            if is_too_long or any(_conflict(kind, other) for other, _ in rules):
                continue
            checker = checker_of(kind)
            with global_seed(rng.getrandbits(63)):
                checker.build_description(**self._arguments(kind, request, rng))
            rule = kind, checker.get_instruction_args() or {}
            if _allow_required_words([*rules, rule]):
                rules.append(rule)
                texts.append(rng.choice(wordings(*rule)))
            if len(rules) == count:
                break
        kinds = [kind for kind, _ in rules]
        # The request stands at any place among the rules, but a rule to repeat it must come after it.
        place = 0 if REPEAT in kinds or rng.random() < 0.7 else rng.randint(1, len(texts))
        texts.insert(place, request)
        prompt = rng.choice([" ", "\n", "\n\n"]).join(texts)
        for kind in kinds:
            if kind in CASES and rng.random() < 0.5:
                prompt = CASES[kind](prompt)
        return {
            "prompt": prompt,
            "request": request,
            "instruction_id_list": kinds,
            "kwargs": [arguments for _, arguments in rules],
        }

    def _arguments(self, kind: str, request: str, rng: random.Random) -> dict[str, Any]:
        """Those that the checker cannot draw, or would draw so that no reply of `reply_words` could follow them."""
        paragraphs = rng.randint(2, min(5, self.reply_words // 15))
        by_kind: dict[str, dict[str, Any]] = {
            REPEAT: {"prompt_to_repeat": request},
            WORDS: {"num_words": rng.randint(3, self.reply_words // 10) * 10},
            SENTENCES: {"num_sentences": rng.randint(4, self.reply_words // 10)},
            CAPITAL_WORDS: {"capital_frequency": rng.randint(2, self.reply_words // 10)},
            FIRST_WORD: {"num_paragraphs": paragraphs, "nth_paragraph": rng.randint(1, paragraphs)},
            "length_constraints:number_paragraphs": {"num_paragraphs": paragraphs},
            "startend:end_checker": {"end_phrase": rng.choice(ENDINGS)},
        }
        return by_kind.get(kind, {})


def _conflict(first: str, second: str) -> bool:
    tables = harness().instructions_registry.INSTRUCTION_CONFLICTS, MORE_CONFLICTS
    return any(first in table.get(second, ()) or second in table.get(first, ()) for table in tables)


def _allow_required_words(rules: Rules) -> bool:
    """Whether the words that some rules ask for stay within the limits that others set on words and letters."""
    required: list[str] = []
    limits = []
    for kind, arguments in rules:
        is_limit = "less than" in (arguments.get("relation"), arguments.get("let_relation"))
        if "forbidden_words" in arguments or (is_limit and kind != SENTENCES):
            limits.append((kind, arguments))
            continue
        required += arguments.get("keywords", [])
        required += [arguments.get("keyword", "")] * arguments.get("frequency", 0)
        required += [arguments.get("section_spliter", "")] * arguments.get("num_sections", 0)
        required += [arguments.get(name, "") for name in ("first_word", "end_phrase", "postscript_marker")]
    for kind, arguments in limits:
        checker = checker_of(kind)
        checker.build_description(**arguments)
        if not checker.check_following(" ".join(required)):
            return False
    return True
