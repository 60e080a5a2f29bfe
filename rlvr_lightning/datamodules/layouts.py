"""The layouts in which people keep conversations for SFT, each read into messages."""

from typing import Any

from rlvr_lightning.environments import Message
from rlvr_lightning.environments.cells import AnyCase, column_name, find_column
from rlvr_lightning.environments.messages import (
    EMPTY,
    REASONING,
    from_cell,
    holds_messages,
    read_messages,
    read_tools,
    with_tools,
)
from rlvr_lightning.errors import UserError, require

LISTS = ("messages", "conversations", "conversation")
PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "completion"), ("prompt", "response"))
SYSTEM = ("system", "system_prompt")
# Fields that hold a part of a conversation in some layout. Others, such as `source`, are taken for labels.
CONTENT = (
    *("instruction", "input", "context", "history", "output", "response", "completion", *LISTS, *SYSTEM, *REASONING),
    *("tool_calls", "functions", "images", "image", "chat_template_kwargs"),
)


def conversation_of(given: dict[str, Any]) -> list[Message]:
    """All of a row, up to its last reply. What has no place in that is an error."""
    unused = AnyCase({name: value for name, value in given.items() if value not in EMPTY})
    messages = _listed(unused) if find_column(unused, *LISTS) else _paired(unused)
    if (system := _take(unused, *SYSTEM)) is not None:
        [message] = read_messages({"role": "system", "content": system}, "system")
        require(
            messages[0]["role"] != "system" or messages[0]["content"] == message["content"],
            "the row has a `system` field and another system message. Keep one.",
        )
        messages = messages if messages[0]["role"] == "system" else [message, *messages]
    tools = [tool for message in messages for tool in message.pop("tools", ())]
    tools += read_tools(_take(unused, "tools") or [])

    said = [message["content"] for message in messages] + [message.get("reasoning_content") for message in messages]
    for name, value in unused.items():
        is_content = column_name(name) in CONTENT and value != "[]"
        is_copy = isinstance(value, str) and any(value.strip() in text for text in said if text)
        require(
            not is_content or is_copy,
            f"the field {name!r} would be dropped. Move it into the messages, or remove or rename it.",
        )
    while messages and (messages[-1]["role"] != "assistant" or messages[-1].get("weight") == 0):
        messages.pop()
    require(messages, "the conversation has no reply to train on. Add an assistant message, or remove the row.")
    require(messages[0]["role"] != "assistant", "the conversation opens with a reply. Put a user message first.")
    return with_tools(messages, tools)


def _take(unused: AnyCase, *names: str) -> Any:
    name = find_column(unused.keys(), *names)
    return None if name is None else unused.pop(name)


def _listed(unused: AnyCase) -> list[Message]:
    name = find_column(unused, *LISTS)
    return read_messages(_take(unused, *LISTS), f"`{name}`", strict=True)


def _paired(unused: AnyCase) -> list[Message]:
    """A prompt and its completion, as TRL and Alpaca have them. Only the completion is trained on."""
    names = next((pair for pair in PAIRS if all(name in unused for name in pair)), None)
    if names is None:
        raise UserError(
            f"the row has only {list(unused)}, apart from empty fields. It needs `messages`, `conversations`, "
            "`prompt` and `completion`, or `instruction` and `output`."
        )
    prompt, completion = (_take(unused, name) for name in names)
    earlier: list[Message] = []
    if names[0] == "instruction":
        more = _take(unused, "input", "context")
        prompt = prompt if more is None else f"{prompt}\n\n{more}"
        for pair in from_cell(_take(unused, "history") or [], "history"):
            require(isinstance(pair, list) and len(pair) == 2, "`history` must be a list of [question, reply] pairs.")
            earlier += [*_part(pair[0], "user", "history"), *_part(pair[1], "assistant", "history")]
    asked = _part(prompt, "user", names[0])
    answered = _part(completion, "assistant", names[1])
    require(
        asked[-1]["role"] != "assistant" or answered[0]["role"] != "assistant",
        "the prompt ends with a reply, and the completion begins with one. Join them, or put a user message between.",
    )
    return [*earlier, *(each | {"weight": 0} if each["role"] == "assistant" else each for each in asked), *answered]


def _part(value: Any, role: str, name: str) -> list[Message]:
    if isinstance(value, int | float) or (isinstance(value, str) and not holds_messages(value)):
        return [{"role": role, "content": str(value)}]
    return read_messages(value, f"`{name}`", strict=True)
