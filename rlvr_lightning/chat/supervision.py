"""What a template writes for one reply of a written conversation. SFT trains on that."""

from rlvr_lightning.chat.template import ASKED, END_THINK, THINK, Template, has_thought, stand_in
from rlvr_lightning.environments import Message
from rlvr_lightning.errors import UserError, require

SWITCH = "--model.chat_template_kwargs"


def after_opener(text: str, opener: str) -> str:
    """Less the start of the reasoning, which the prompt already holds."""
    start = text.lstrip()
    if not start.startswith(THINK):
        return text
    return start.removeprefix(opener if start.startswith(opener) else THINK)


def written(template: Template, history: list[Message], reply: Message) -> tuple[str, str]:
    """The end of the prompt, and all that follows it when `reply` is the last message. Nothing of it may be lost."""
    shape = [stand_in(message, ASKED, template.opener) for message in history]
    cue = template.render(shape).rpartition(ASKED)[2]
    text = _following(template, shape, cue, reply)
    thought, closed, answer = reply["content"].rpartition(END_THINK)
    thought = reply.get("reasoning_content") or after_opener(thought, THINK)
    is_open = cue.rstrip().endswith(THINK)

    if thought.strip() not in text or (closed and is_open and END_THINK not in text):
        # Some templates drop the reasoning of every finished reply, yet their models write it.
        require(
            (closed or is_open) and END_THINK not in cue,
            "a reply has reasoning (reasoning_content, reasoning, thinking or a <think> block) that the model's chat "
            f"template would drop. Turn its thinking on with {SWITCH}, or write it in the content, or remove it.",
        )
        bare = {key: value for key, value in reply.items() if key != "reasoning_content"} | {"content": answer}
        reasoning = reply["content"].removesuffix(answer) if closed else thought + END_THINK
        text = (after_opener(reasoning, template.opener) if is_open else reasoning) + _following(
            template, shape, cue, bare
        ).rpartition(END_THINK)[2]
    require(
        END_THINK in text or not is_open,
        f"the model's chat template opens {THINK} for every reply, and a reply never closes it. Give it its reasoning "
        f"(reasoning_content, or {THINK}…{END_THINK} in the content), or turn thinking off with {SWITCH}.",
    )
    _require_whole(text, answer, reply)
    return cue, text


def _following(template: Template, shape: list[Message], cue: str, reply: Message) -> str:
    whole = template.render([*shape, reply], to_reply=False).rpartition(ASKED)[2]
    if whole.startswith(cue):
        return whole.removeprefix(cue)
    if template.opener and whole.startswith(stem := cue.removesuffix(template.opener)):
        return after_opener(whole.removeprefix(stem), template.opener)
    # The prompt ends with something that a finished reply lacks, such as reasoning that is closed at once.
    stem = cue.removesuffix(template.cue.removeprefix(template.shared_cue))
    if not whole.startswith(stem):
        raise UserError("the model's chat template starts a finished reply otherwise than a new one. Mend it.")
    require(
        not has_thought(reply),
        f"a reply has reasoning, but the model's chat template ends the prompt with none. Turn it on with {SWITCH}.",
    )
    return whole.removeprefix(stem)


def _require_whole(text: str, answer: str, reply: Message) -> None:
    require(
        all(word in text for word in answer.split()),
        "the model's chat template would drop a reply's content"
        + (
            " beside its tool_calls. Remove it, or make it a reply of its own."
            if "tool_calls" in reply
            else ". Mend it."
        ),
    )
    names = [call["function"]["name"] for call in reply.get("tool_calls", ())]
    require(
        all(text.count(name) >= names.count(name) for name in names),
        "the model's chat template would drop some of a reply's tool_calls. Give each call a reply of its own.",
    )
