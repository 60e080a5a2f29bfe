"""The ready-made reward for code."""

import ast
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent
from typing import Any

from rlvr_lightning.environments.call_format import CALL
from rlvr_lightning.environments.cells import AnyCase, find_column
from rlvr_lightning.environments.messages import from_cell
from rlvr_lightning.environments.rewards.answers import without_reasoning
from rlvr_lightning.environments.rewards.ready import ReadyMade
from rlvr_lightning.errors import UserError, require
from rlvr_lightning.execution.sandbox import Sandbox

TEST_COLUMNS = ("tests", "test", "test_list")
_CODE_BLOCK = re.compile(r"(?ims)^[ \t]*```(\w*)[ \t]*\n(.*?)(```|\Z)")
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign)


class CodeTests(ReadyMade):
    """Runs a reply's last block of Python in a `Sandbox`, and then the row's tests."""

    def __init__(self, column: str | None = None, **limits: Any) -> None:
        self.columns = (column,) if column else TEST_COLUMNS
        self.sandbox = Sandbox(**limits)

    def check(self, row: dict[str, Any]) -> None:
        self.tests(row)

    def tests(self, row: dict[str, Any]) -> str:
        column = find_column(row, *self.columns)
        require(column, f"the row has no {' or '.join(self.columns)} column, only {list(row)}. Add or rename one.")
        given = row[str(column)]
        if isinstance(given, str) and given.lstrip().startswith("["):
            given = from_cell(given, "the list of tests")
        lines = given if isinstance(given, list) else [given]
        require(all(isinstance(line, str) for line in lines), "the tests must be Python, as text or a list of texts.")
        tests = "\n".join(lines)
        try:
            statements = ast.parse(tests).body
        except SyntaxError as error:
            raise UserError(
                f"the tests are not Python ({error.msg}, on their line {error.lineno}). Fix them."
            ) from error
        if "def check(" in tests and (name := AnyCase(row).get("entry_point")):  # HumanEval's layout
            return f"{tests}\ncheck({name})"
        runs = [each for each in statements if not isinstance(each, _DEFINITIONS) and "__main__" not in ast.dump(each)]
        require(runs, "the tests run nothing, so any code would pass. Add `assert` lines, or call the test functions.")
        return tests

    def __call__(self, reply: str, row: dict[str, Any], is_unfinished: bool = False) -> bool:
        text = without_reasoning(reply)
        is_unfinished = is_unfinished or bool(CALL.search(text))
        text = CALL.sub("", text)
        blocks = [
            code
            for kind, code, end in _CODE_BLOCK.findall(text)
            if kind.lower() in ("", "py", "python", "python3") and (end or not is_unfinished)
        ]
        if not blocks and (is_unfinished or not text.strip()):
            return False
        return self.sandbox.run(dedent(blocks[-1]) if blocks else text, self.tests(row)).passed

    def judge_all(self, cases: Sequence[tuple[str, dict[str, Any], bool]]) -> list[bool | None]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(lambda case: self(*case), cases))
