"""The forms in which data sets hold a conversation."""

import ast
import json
from typing import Any

from shardpress_ids.errors import RowError

Message = dict[str, Any]

CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("instruction", "prompt")
CONTEXT_KEYS = ("input", "context")
ANSWER_KEYS = ("output", "completion", "response")
ALL_KEYS = (*CHAT_KEYS, *PROMPT_KEYS, *CONTEXT_KEYS, *ANSWER_KEYS, "system", "history", "tools")
USUAL_ROLES = ("system", "user", "assistant", "tool")
SPEAKERS = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot"), "assistant")
# Under `role` these stay, since some templates have such roles of their own.
SHAREGPT_ROLES = {
    "observation": "tool",
    "function_response": "tool",
    "function_call": "assistant",
    "model": "assistant",
}


def as_list(value: object) -> object:
    """Reads a list that a table holds as text, in JSON or as Python prints it."""
    if not isinstance(value, str):
        return value
    for read in (json.loads, ast.literal_eval):
        try:
            return read(value.strip() or "null")
        except (ValueError, SyntaxError, RecursionError):
            continue
    return value


def as_role(speaker: object, aliases: dict[str, str]) -> str:
    name = speaker.strip().lower() if isinstance(speaker, str) else ""
    return aliases.get(name, name if name in USUAL_ROLES or not name else str(speaker))


def as_message(value: object, index: int) -> dict[str, Any]:
    # Tables fill in null for the keys that only some messages have.
    message = {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
    if "role" in message:
        message["role"] = as_role(message["role"], SPEAKERS)
    else:
        role = as_role(message.get("from"), SPEAKERS | SHAREGPT_ROLES)
        message = {"role": role, "content": message.get("value")}
    has_content = isinstance(message.get("content"), (str, list)) or message.get("tool_calls")
    if not message["role"] or not has_content:
        raise RowError(f"lacks `role` or `content` in messages[{index}]")
    return {"content": None} | message


def as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def with_joined_parts(message: Message) -> Message:
    """Keeps the text of a list of parts. Pictures and sound are never calibrated on."""
    if not isinstance(message["content"], list):
        return message
    texts = (each.get("text") if isinstance(each, dict) else each for each in message["content"])
    return message | {"content": "\n".join(str(each) for each in texts if each)}


def with_plain_content(message: Message) -> Message:
    """For a template that takes neither a list of parts nor a bare tool call."""
    return with_joined_parts(message | {"content": message["content"] or ""})


def is_chat(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) for each in value)


def as_chat_or_text(cell: str) -> object:
    """A table's cell that holds messages, as those; any other as it is."""
    value = as_list(cell) if cell.lstrip().startswith("[") else None
    if not isinstance(value, list) or not value:
        return cell
    are_messages = all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in value)
    return value if are_messages else cell


def as_messages(value: object, key: str) -> list[Message]:
    value = as_list(value)
    if not isinstance(value, list) or not value:
        raise RowError(f"has a `{key}` that is not a list with something in it")
    return [as_message(each, index) for index, each in enumerate(value)]


def first_of(row: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """pandas leaves NaN where a row has nothing."""
    values = (row.get(key) for key in keys)
    return next((each for each in values if each == 0 or (each and each == each)), None)


def is_pair(row: dict[str, Any]) -> bool:
    """Whether the row is a prompt with its answer, and no whole conversation."""
    has_both = all(any(key in row for key in keys) for keys in (PROMPT_KEYS, ANSWER_KEYS))
    return has_both and first_of(row, CHAT_KEYS) is None


def text_under(row: dict[str, Any], keys: tuple[str, ...]) -> str:
    value = first_of(row, keys)
    parts = value if isinstance(value, list) else [] if value is None else [value]
    if any(isinstance(each, (dict, list)) for each in parts):
        key = next(key for key in keys if row.get(key) is value)
        raise RowError(f"has no text under `{key}`, but an object or a list of lists")
    return "\n\n".join(map(str, parts))


def text_asked(pair: dict[str, Any]) -> str:
    return "\n\n".join(filter(None, (text_under(pair, k) for k in (PROMPT_KEYS, CONTEXT_KEYS))))


def has_turns(pair: dict[str, Any]) -> bool:
    return any(is_chat(first_of(pair, keys)) for keys in (PROMPT_KEYS, ANSWER_KEYS))


def earlier_turns(pair: dict[str, Any]) -> list[Message]:
    history = as_list(first_of(pair, ("history",))) or []
    if not isinstance(history, list) or any(
        not isinstance(each, list) or len(each) != 2 for each in history
    ):
        raise RowError("has a `history` that is not a list of pairs")
    return [
        {"role": role, "content": content}
        for exchange in history
        for role, content in zip(("user", "assistant"), exchange, strict=True)
    ]


def turns_of_pair(row: dict[str, Any]) -> list[Message]:
    asked, answer = first_of(row, PROMPT_KEYS), first_of(row, ANSWER_KEYS)
    if not is_chat(answer):
        is_absent = answer is None and is_chat(asked)
        answer = (
            [] if is_absent else [{"role": "assistant", "content": text_under(row, ANSWER_KEYS)}]
        )
    if not is_chat(asked):
        asked = [*earlier_turns(row), {"role": "user", "content": text_asked(row)}]
    return as_messages([*asked, *answer], "prompt")


def conversation_of(row: dict[str, Any]) -> list[Message]:
    if is_pair(row):
        messages = turns_of_pair(row)
    elif key := next((key for key in CHAT_KEYS if first_of(row, (key,))), None):
        messages = as_messages(row[key], key)
    else:
        raise RowError(f"has a prompt and no answer under {', '.join(ANSWER_KEYS)}")
    system = first_of(row, ("system",))
    if isinstance(system, str) and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages


def joined(pair: dict[str, Any]) -> str:
    """A pair as a model without a chat template reads it. A completion goes on from its prompt."""
    return ("" if "completion" in pair else "\n\n").join(
        (text_asked(pair), text_under(pair, ANSWER_KEYS))
    )
