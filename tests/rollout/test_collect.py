import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mock_endpoint import completion, failure, serving

from rlvr_lightning import UserError
from rlvr_lightning.environments import Countdown, TicTacToe
from rlvr_lightning.rollout.collect import Filter, collect
from rlvr_lightning.rollout.endpoint import EndpointPlayer
from rlvr_lightning.rollout.players import RandomPlayer


class Counting(RandomPlayer):
    turns = 0

    def reply(self, environment, episodes):
        self.turns += len(episodes)
        return super().reply(environment, episodes)


def run(output, player=None, history=True, games=20, **options):
    environment = TicTacToe(history=history)
    tasks = environment.make_tasks(random.Random(0), games, "train")
    options = {"settings": {"player": "random"}, "chunk_size": 8, **options}
    return collect(environment, player or RandomPlayer(), tasks, output, **options)


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "new" / "games.jsonl"


def test_one_row_for_each_episode(output):
    player, heard = Counting(), []
    result = run(output, player, progress=lambda done, count: heard.append(done))
    assert (result.episodes, result.kept, result.rows, heard) == (20, 20, 20, [0, 8, 16, 20])
    assert [row["id"] for row in rows(output)] == [f"{number:05d}" for number in range(20)]
    for row in rows(output):
        roles = [message["role"] for message in row["messages"]]
        assert roles == ["system", *["user", "assistant"] * (len(roles) // 2)]
    assert sum(len(row["messages"]) // 2 for row in rows(output)) == player.turns


def test_one_row_for_each_turn_where_the_history_is_hidden(output):
    player = Counting()
    result = run(output, player, history=False)
    assert result.rows == len({row["id"] for row in rows(output)}) == player.turns
    assert {tuple(m["role"] for m in row["messages"]) for row in rows(output)} == {("system", "user", "assistant")}


def test_filters_change_without_playing_again(output):
    with pytest.raises(UserError, match=r"keep none of the 20 episodes \(20 pass format_rate>=1, 0 pass reward>2\)"):
        run(output, filters=["format_rate>=1", "reward>2"])
    assert not output.exists()
    player = Counting()
    result = run(output, player, filters=["loss == 0", "format_rate>=1"])
    assert 0 < result.kept == len(rows(output)) == round(20 * (1 - result.metrics["loss"])) < 20
    assert run(output, player, filters=["reward>=0.7"]).kept == result.kept and player.turns == 0
    with pytest.raises(UserError, match="names no metric"):
        run(output, filters=["los==0"])


def test_an_unknown_metric_is_found_after_the_first_chunk(output):
    with pytest.raises(UserError, match="'los==0' names no metric.* loss,"):
        run(output, filters=["los==0"])
    heard = []
    run(output, progress=lambda done, count: heard.append(done))
    assert heard[0] == 8


@pytest.mark.parametrize("text", ["", "loss", "loss=0", "loss==nan", "==0", "loss==0 or win==1", "0<loss<1"])
def test_unreadable_filters(text):
    with pytest.raises(UserError, match="Cannot read the filter"):
        Filter(text)


def test_filter_conditions():
    values = {"a/b": 0.1 + 0.2}
    passing = [sign for sign in ("==", "!=", "<", "<=", ">", ">=") if Filter(f"a/b {sign} .3")(values)]
    assert passing == ["==", "<=", ">="] and not Filter("c!=1")(values)


def test_a_journal_cut_anywhere_gives_the_same_output(output):
    run(output)
    journal = output.with_name("games.jsonl.journal")
    expected, whole = output.read_bytes(), journal.read_bytes()
    for size in range(0, len(whole), len(whole) // 23):
        output.unlink()
        journal.write_bytes(whole[:size])
        saved = sum(b'"turn":' in line for line in whole[:size].split(b"\n")[:-1])
        player = Counting()
        run(output, player, chunk_size=5)
        assert output.read_bytes() == expected
        assert saved + player.turns == whole.count(b'"turn":')
        assert len(rows(journal)) == whole.count(b"\n")


KILLED = """
import os, random, signal, sys
from rlvr_lightning.environments import TicTacToe
from rlvr_lightning.rollout.collect import collect
from rlvr_lightning.rollout.players import RandomPlayer

class Doomed(RandomPlayer):
    calls = 0
    def reply(self, environment, episodes):
        self.calls += 1
        if self.calls == 8:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().reply(environment, episodes)

tasks = TicTacToe().make_tasks(random.Random(0), 20, "train")
collect(TicTacToe(), Doomed(), tasks, sys.argv[1], settings={"player": "random"}, chunk_size=8)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_collection_carries_on(output, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, output], timeout=120).returncode == -signal.SIGKILL
    resumed, fresh = Counting(), Counting()
    run(output, resumed)
    run(tmp_path / "fresh.jsonl", fresh)
    assert rows(output) == rows(tmp_path / "fresh.jsonl") and 0 < resumed.turns < fresh.turns


def test_an_endpoint_that_fails_mid_chunk_is_asked_nothing_twice(output, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    tasks = [{"numbers": [1, 2], "target": target} for target in range(12)]

    def answer(request, number):
        return failure(500) if number == 5 else completion(f"reply {number}")

    with serving(answer) as server:
        player = EndpointPlayer(server.url, "teacher", concurrency=3, retries=0)
        with pytest.raises(UserError, match="status 500"):
            collect(Countdown(), player, tasks, output, settings={})
        collect(Countdown(), player, tasks, output, settings={})
    assert len(server.requests) == 13
    for target, row in enumerate(rows(output)):
        *prompt, reply = row["messages"]
        assert prompt[-1]["content"].endswith(f"Target: {target}")
        assert server.requests[int(reply["content"].split()[1])]["messages"] == prompt


@pytest.mark.parametrize(
    ("change", "name"), [({"settings": {"player": "solver"}}, "player"), ({"seed": 1}, "seed"), ({"games": 9}, "tasks")]
)
def test_other_settings_are_refused(output, change, name):
    run(output)
    before = {path: path.read_bytes() for path in output.parent.iterdir()}
    with pytest.raises(UserError, match=f"other settings: (the )?{name}\\."):
        run(output, **change)
    assert {path: path.read_bytes() for path in output.parent.iterdir()} == before


def test_the_count_can_grow(output):
    run(output, count=5)
    first = rows(output)
    assert run(output, count=45).rows == 45 and rows(output)[:5] == first


def test_bad_outputs(output):
    with pytest.raises(UserError, match="Another collection"):
        run(output, progress=lambda done, count: run(output))
    run(output, settings={"player": "another"})  # nothing had been played
    with pytest.raises(UserError, match="is a folder"):
        run(output.parent)
    with pytest.raises(UserError, match="Cannot write"):
        run(output / "inside.jsonl")
    Path(f"{output}.journal").write_text("{}\nnonsense\n")
    with pytest.raises(UserError, match="damaged"):
        run(output)
