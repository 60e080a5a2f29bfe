"""Chat messages as people write them, read into the one form that transformers' templates take."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rlvr_lightning.environments.cells import AnyCase, column_name
from rlvr_lightning.environments.media import refuse_media
from rlvr_lightning.errors import UserError, require

Message = dict[str, Any]
"""A chat message: a `role` and a text `content`.

A reply may have `tool_calls` and `reasoning_content`. A conversation's first message holds its `tools`, if any.
"""

ROLES = ("system", "user", "assistant", "tool")
OTHER_ROLES = {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
    "observation": "tool",
}
REASONING = ("reasoning_content", "reasoning", "thinking")
LABELS = ("name", "tool_call_id")
FIELDS = {"role", "from", "content", "value", "tool_calls", "function_call", "tools", "weight", *REASONING, *LABELS}
EMPTY: tuple[object, ...] = (None, "", [], {})
_WRITTEN_OUT = re.compile(
    r"""(?is)\s*\[?\s*\{(?=.*["'](role|from)["']\s*:)(?=.*["'](content|value)["']\s*:).*[]}]\s*"""
)


def holds_messages(text: str) -> bool:
    """Whether a cell's text is messages, written out as JSON or as Python prints them."""
    return bool(_WRITTEN_OUT.fullmatch(text))


def from_cell(value: Any, name: str) -> Any:
    """A CSV cell holds a list as text."""
    if not isinstance(value, str):
        return value
    for read in json.loads, ast.literal_eval:  # the latter runs nothing
        try:
            return read(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    raise UserError(f"{name} is neither JSON nor a Python list: {value[:60]!r}. Write it with json.dumps.")


def read_messages(value: Any, name: str, strict: bool = False) -> list[Message]:
    """`name` is what errors call them. With `strict`, a field that has no meaning here is an error."""
    value = from_cell(value, name)
    value = [value] if isinstance(value, Mapping) else value
    require(
        isinstance(value, list | tuple) and value and all(isinstance(message, Mapping) for message in value),
        f"{name} must be a list of messages, each with a role and a content.",
    )
    return [_read_message(AnyCase(message), strict) for message in value]


def _read_message(given: AnyCase, strict: bool) -> Message:
    written_role = given.get("role") or given.get("from")
    require(written_role, f"a message has no role, only {list(given)}. Add one.")
    speaker = str(written_role).strip().lower()
    role = OTHER_ROLES.get(speaker, speaker)
    require(role in ROLES, f"unknown role {written_role!r}. Use {', '.join(ROLES)}.")
    unknown = [key for key, value in given.items() if column_name(key) not in FIELDS and value not in EMPTY]
    require(
        not (strict and unknown), f"a {role} message has the fields {unknown}, which would be dropped. Remove them."
    )

    content = given.get("value") if given.get("content") is None else given["content"]
    calls = given.get("tool_calls") or given.get("function_call")
    if speaker == "function_call":  # ShareGPT's way
        calls = content
        content = ""
    thoughts = [given[key] for key in REASONING if given.get(key)]
    if isinstance(content, list):
        thoughts += [part.get("thinking") or part.get("text") or "" for part in content if _is_thought(part)]
        content = [part for part in content if not _is_thought(part)]
    require(
        content is not None or calls or thoughts,
        f"the {role}'s content is missing, or is not text. Give it as a string.",
    )

    message: Message = {"role": role, "content": _text("" if content is None else content, role)}
    message |= {key: str(given[key]) for key in LABELS if given.get(key)}
    if given.get("tools"):
        message["tools"] = read_tools(given["tools"])
    require(role == "assistant" or not (calls or thoughts), f"a {role} message has tool calls or reasoning. Move them.")
    if thoughts:
        thoughts = [_text(thought, role) for thought in thoughts]
        require(len(set(thoughts)) == 1, "a reply has several fields of reasoning, which differ. Keep one.")
        message["reasoning_content"] = thoughts[0]
    if role == "assistant" and not _is_trained(given.get("weight")):
        message["weight"] = 0
    if calls:
        calls = from_cell(calls, "tool_calls")
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [call if _is_spoilt(call, message) else read_call(call) for call in listed]
    return message


def _is_thought(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("thinking", "reasoning")


def _is_spoilt(call: object, message: Message) -> bool:
    """`collect` keeps a malformed call, in a reply that is not trained on."""
    return isinstance(call, Mapping) and bool(call.get("error")) and message.get("weight") == 0


def _is_trained(weight: object) -> bool:
    require(weight in (None, 0, 1, "0", "1"), f"a reply's weight is {weight!r}. Give 0 to leave it out, or 1.")
    return weight not in (0, "0")


def _text(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    texts = [AnyCase(part).get("text") if isinstance(part, Mapping) else None for part in parts]
    if all(isinstance(text, str) for text in texts):
        return "".join(map(str, texts))
    if role == "tool":
        refuse_media(content, "A tool message")
        return json.dumps(content, ensure_ascii=False, default=str)
    kinds = {str(part.get("type")) for part in parts if isinstance(part, Mapping) and not part.get("text")} - {"None"}
    refuse_media(content, f"A {role} message")
    what = f"has a part of type {min(kinds)}, and only text can be trained on" if kinds else "is not text"
    raise UserError(f"a {role} message's content {what}. Give it as a string.")


def read_call(given: Any) -> dict[str, Any]:
    """A tool call in transformers' form: its arguments are a dict, where OpenAI's are JSON text."""
    require(isinstance(given, Mapping), "a tool call must be an object with a name and arguments.")
    function = given.get("function") or given
    require(isinstance(function, Mapping), "a tool call must be an object with a name and arguments.")
    name = function.get("name")
    require(name and isinstance(name, str), "a tool call has no name.")
    arguments = function.get("arguments") or function.get("parameters") or {}
    arguments = from_cell(arguments, f"the arguments of {name}")
    require(isinstance(arguments, dict), f"the arguments of {name} must be an object of names and values.")
    label = {"id": str(given["id"])} if given.get("id") else {}
    return {**label, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_tools(given: Any) -> list[dict[str, Any]]:
    """JSON schemas, each under `function` as templates expect."""
    tools = from_cell(given, "tools")
    require(isinstance(tools, list | tuple), "tools must be a list of JSON schemas.")
    tools = [from_cell(tool, "a tool") for tool in tools]
    functions = [tool.get("function") or tool if isinstance(tool, Mapping) else None for tool in tools]
    require(all(isinstance(f, Mapping) and f.get("name") for f in functions), "a tool's schema has no name. Add one.")
    return [{"type": "function", "function": function} for function in functions]


def with_tools(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    return [{**messages[0], "tools": list(tools)}, *messages[1:]] if tools else list(messages)


def is_prefilled(messages: Sequence[Message]) -> bool:
    """A prompt that ends with the start of a reply, for the model to continue."""
    return messages[-1]["role"] == "assistant"


def with_reply(messages: Sequence[Message], reply: Message) -> list[Message]:
    """The conversation after a reply. One that was prefilled is a single message."""
    if messages and is_prefilled(messages):
        return [*messages[:-1], {**messages[-1], **reply, "content": messages[-1]["content"] + reply["content"]}]
    return [*messages, reply]


def shown(message: Mapping[str, Any]) -> str:
    """All that a message says, for a person to read."""
    lines = [f"<think>{message['reasoning_content']}</think>"] if message.get("reasoning_content") else []
    lines.append(str(message.get("content") or ""))
    for call in message.get("tool_calls") or ():
        function = call["function"]
        arguments = ", ".join(f"{name}={value!r}" for name, value in function["arguments"].items())
        lines.append(f"malformed call: {call['text']}" if "error" in call else f"call: {function['name']}({arguments})")
    return "\n".join(filter(None, lines))


def all_messages(row: Mapping[str, Any]) -> list[Message]:
    """Those of a logged episode, with the conversations that came before its last."""
    return [message for conversation in (*row.get("earlier", ()), row["messages"]) for message in conversation]


def transcript(messages: Sequence[Message], turn_rewards: Sequence[float] = ()) -> str:
    """The messages one after another. The last replies get the `turn_rewards`."""
    return "\n".join(f"[{label}] {shown(message)}" for label, message in labelled(messages, turn_rewards))


def labelled(messages: Sequence[Message], turn_rewards: Sequence[float] = ()) -> list[tuple[str, Message]]:
    labels = [str(message["role"]) for message in messages]
    replies = [place for place, role in enumerate(labels) if role == "assistant"]
    for place, reward in zip(reversed(replies), reversed(turn_rewards), strict=False):
        labels[place] += f", reward {reward:.3g}"
    return list(zip(labels, messages, strict=True))
