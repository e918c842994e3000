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
SHAREGPT_ROLES = {
    "human": "user",
    "observation": "tool",
    "function_response": "tool",
} | dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "function_call"), "assistant")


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


def as_message(value: object, index: int) -> dict[str, Any]:
    # Tables fill in null for the keys that only some messages have.
    message = {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
    if "role" not in message and isinstance(speaker := message.get("from"), str):
        message = {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
    has_content = isinstance(message.get("content"), (str, list)) or message.get("tool_calls")
    if not isinstance(message.get("role"), str) or not has_content:
        raise RowError(f"lacks `role` or `content` in messages[{index}]")
    return {"content": None} | message


def with_plain_content(message: Message) -> Message:
    """For a template that takes neither a list of parts nor a bare tool call."""
    parts = message["content"] or []
    if isinstance(parts, list) and all(
        isinstance(each, dict) and each.get("text") for each in parts
    ):
        return message | {"content": "\n".join(str(each["text"]) for each in parts)}
    return message


def as_messages(value: object, key: str) -> list[Message]:
    value = as_list(value)
    if not isinstance(value, list) or not value:
        raise RowError(f"has a `{key}` that is not a list with something in it")
    return [as_message(each, index) for index, each in enumerate(value)]


def first_of(row: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """pandas leaves NaN where a row has nothing."""
    values = (row.get(key) for key in keys)
    return next((each for each in values if each and each == each), None)


def is_pair(row: dict[str, Any]) -> bool:
    """Whether the row is a prompt with its answer, and no whole conversation."""
    has_both = all(any(key in row for key in keys) for keys in (PROMPT_KEYS, ANSWER_KEYS))
    return has_both and first_of(row, CHAT_KEYS) is None


def texts_of_pair(row: dict[str, Any]) -> tuple[str, str]:
    asked = (first_of(row, keys) for keys in (PROMPT_KEYS, CONTEXT_KEYS))
    return "\n\n".join(str(part) for part in asked if part), str(first_of(row, ANSWER_KEYS) or "")


def has_turns(pair: dict[str, Any]) -> bool:
    return isinstance(first_of(pair, PROMPT_KEYS), list)


def turns_of_pair(row: dict[str, Any]) -> list[Message]:
    if has_turns(row):
        answer = first_of(row, ANSWER_KEYS) or []
        if isinstance(answer, str):
            answer = [{"role": "assistant", "content": answer}]
        return as_messages([*first_of(row, PROMPT_KEYS), *answer], "prompt")
    history = as_list(first_of(row, ("history",))) or []
    if not isinstance(history, list) or any(
        not isinstance(each, list) or len(each) != 2 for each in history
    ):
        raise RowError("has a `history` that is not a list of pairs")
    return [
        {"role": role, "content": content}
        for exchange in (*history, texts_of_pair(row))
        for role, content in zip(("user", "assistant"), exchange, strict=True)
    ]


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
    return ("" if "completion" in pair else "\n\n").join(texts_of_pair(pair))
