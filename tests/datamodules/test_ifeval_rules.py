"""Rules that are added to a file's requests."""

import itertools
import json
import random
import re

import pytest

from rlvr_lightning import UserError
from rlvr_lightning.datamodules import IFEvalDataModule
from rlvr_lightning.environments.builtin.ifeval import RuleGenerator
from rlvr_lightning.environments.builtin.rule_wordings import WORDINGS, wordings
from rlvr_lightning.environments.rewards.ready_made.ifeval import IFEval, harness

HELD_OUT = ["punctuation:no_comma", "language:response_language"]
REQUEST = "Name a river, and say where it ends."


@pytest.fixture(scope="module")
def rows():
    generator = RuleGenerator(max_rules=5, reply_words=50)
    return [generator.add_rules(REQUEST, random.Random(seed)) for seed in range(1000)]


def data_of(folder, rows, **settings):
    file = folder / "requests.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return IFEvalDataModule(train_file=str(file), time_limit=None, **settings)


def requests(count):
    return [{"prompt": f"Name {number} rivers."} for number in range(count)]


def test_a_prompt_states_the_rules_that_are_checked(rows):
    for row in rows:
        prompt = row["prompt"].lower()
        assert REQUEST.lower() in prompt
        for kind, arguments in zip(row["instruction_id_list"], row["kwargs"], strict=True):
            assert any(text.lower() in prompt for text in wordings(kind, arguments))
    for row in rows[:100]:
        IFEval().check(row)
    assert len({kind for row in rows for kind in row["instruction_id_list"]}) == 25


def test_every_wording_has_all_of_its_rules_arguments(rows):
    rules = {kind: each for row in rows for kind, each in zip(row["instruction_id_list"], row["kwargs"], strict=True)}
    assert WORDINGS.keys() <= rules.keys()
    for kind in WORDINGS.keys() - {"combination:repeat_prompt"}:
        values = [each for value in rules[kind].values() for each in (value if isinstance(value, list) else [value])]
        assert all(str(value) in text for text in wordings(kind, rules[kind]) for value in values)


@pytest.mark.parametrize(("case", "is_in_case"), [("capital", str.isupper), ("lowercase", str.islower)])
def test_only_prompts_that_ask_for_a_case_are_written_in_it_and_not_all_of_them(rows, case, is_in_case):
    seen = {(f"change_case:english_{case}" in row["instruction_id_list"], is_in_case(row["prompt"])) for row in rows}
    assert seen == {(False, False), (True, False), (True, True)}


def test_no_rules_conflict(rows):
    conflicts = harness().instructions_registry.INSTRUCTION_CONFLICTS
    for row in rows:
        kinds = row["instruction_id_list"]
        assert not any(second in conflicts[first] for first, second in itertools.permutations(kinds, 2))
        assert "combination:repeat_prompt" not in kinds or len(kinds) == 1
        given = {name: value for arguments in row["kwargs"] for name, value in arguments.items()}
        assert given.get("nth_paragraph", 0) <= given.get("num_paragraphs", 0)
        assert given.get("num_words", 0) <= 50
        needed = " ".join([*given.get("keywords", []), given.get("end_phrase", ""), given.get("first_word", "")])
        assert set(given.get("forbidden_words", [])).isdisjoint(re.findall(r"\w+", needed.lower()))
        if given.get("let_relation") == "less than":
            assert needed.lower().count(given["letter"]) < given["let_frequency"]


def test_no_request_is_in_both_splits_and_no_held_out_kind_in_either(tmp_path):
    data = data_of(tmp_path, requests(60), held_out_rules=HELD_OUT)
    train, dev = ({task["columns"]["request"] for task in tasks} for tasks in (data.train_pool, data.dev_tasks))
    assert train.isdisjoint(dev)
    assert (len(data.train_pool), len(data.dev_tasks)) == (4 * len(train), 4 * len(dev))
    assert len(train | dev) == 60
    for task in [*data.train_pool, *data.dev_tasks]:
        assert set(HELD_OUT).isdisjoint(task["columns"]["instruction_id_list"])


def test_a_requests_rules_depend_only_on_it_and_the_dev_seed(tmp_path):
    def prompts(rows, **settings):
        return {task["prompt"] for task in data_of(tmp_path, rows, **settings).load_train()}

    first = prompts(requests(5), seed=0)
    assert first < prompts(requests(9)[::-1], seed=1)
    assert first != prompts(requests(5), dev_seed=1)


def test_rules_follow_a_template_and_long_requests_are_left_out(tmp_path):
    rows = [{"instruction": "Shorten this.", "input": "word " * count} for count in (1, 2, 30)]
    data = data_of(tmp_path, rows, prompt_template="{instruction} {input}", max_request_words=9, conversational=True)
    tasks = data.load_train()
    assert {task["columns"]["request"] for task in tasks} == {"Shorten this. word", "Shorten this. word word"}
    assert all(len(task["prompt"][-1]["content"]) > len(task["columns"]["request"]) + 10 for task in tasks)


def test_mistakes_are_refused(tmp_path, rows):
    with pytest.raises(UserError, match="'no_comma' is no kind of rule"):
        data_of(tmp_path, requests(2), held_out_rules=["no_comma"])
    with pytest.raises(UserError, match="has rules already"):
        data_of(tmp_path, rows[:2]).load_train()
