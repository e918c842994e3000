"""Token ids, by the model's own tokenizer and chat template."""

import functools
import itertools
from datetime import datetime
from pathlib import Path
from typing import Any

from shardpress_ids import chats
from shardpress_ids.errors import INSTALL, InputError, RowError, need
from shardpress_ids.rows import text_lines

COLUMNS = ("input_ids", *chats.CHAT_KEYS, "text")
TOKENIZER_FILES = ("tokenizer.*", "vocab.*", "*.model", "*.tiktoken")
# Some templates write today's date, and the same data must give the same ids on any day.
TEMPLATE_DATE = datetime(2026, 1, 1)
# Stands for a turn's content, to see what a template makes of it.
PROBE = "probe7f3a"


def explain_no_tokenizer(model: str) -> InputError:
    if Path(model).is_file():
        remedy = "run shardpress-ids with the folder of the model that it was made from"
        return InputError(model, "is one file, and chats need a tokenizer's files", remedy)
    if not Path(model).is_dir():
        remedy = "check the name and the network; for a gated model, run `hf auth login`"
        return InputError(model, "is no folder or hub model that can be reached", remedy)
    if not any(any(Path(model).glob(files)) for files in TOKENIZER_FILES):
        return InputError(model, "has no tokenizer files", "give the folder that has them")
    remedy = f"download its files again, and run `{INSTALL}`"
    return InputError(model, "has no usable tokenizer", remedy)


def check_surrogates(text: str) -> None:
    try:
        text.encode()
    except UnicodeError as error:
        raise RowError("has half of a surrogate pair in its text") from error


class Encoder:
    def __init__(self, model: str, template: Path | None, trusts_code: bool) -> None:
        self.model = model
        load = need("transformers").AutoTokenizer.from_pretrained
        # Where it can import mistral-common, transformers would prefer this file to tokenizer.json.
        options = {"mistral_format": False} if Path(model, "tekken.json").exists() else {}
        try:
            self.tokenizer = load(model, trust_remote_code=trusts_code, **options)
        except Exception as error:  # Each tokenizer class has its own kinds.
            if "trust_remote_code" in str(error):
                remedy = "if you trust its authors, add --trust-remote-code"
                raise InputError(model, "has a tokenizer with code of its own", remedy) from error
            raise explain_no_tokenizer(model) from error
        if template is not None:
            self.tokenizer.chat_template = "".join(text_lines(template))
        self.template_source = template or model
        self.start = self.tokenizer.bos_token_id
        self.adds_start = self.tokenizer("a")["input_ids"][:1] == [self.start]
        self.shown_roles = set(chats.USUAL_ROLES)

    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def needs_no_template(self, row: dict[str, Any]) -> bool:
        return not self.has_template() and chats.is_pair(row) and not chats.has_turns(row)

    def encode(self, row: object, column: str | None) -> list[int]:
        if not isinstance(row, dict):
            row = {column or "text": row}
        keys = [key for key in ([column] if column else COLUMNS) if row.get(key) is not None]
        if not keys and not column and chats.is_pair(row):
            if self.needs_no_template(row):
                return self.encode_text(chats.joined(row))
            return self.with_start(self.encode_conversation(row))
        if not keys:
            wanted = column or "input_ids, messages, conversations, text"
            raise RowError(f"has no value for {wanted}; its keys are {', '.join(map(str, row))}")
        value = row[keys[0]]
        if isinstance(value, str) and keys[0] not in COLUMNS[:-1]:
            return self.encode_text(value)
        value = chats.as_list(value)
        if not isinstance(value, list) or not value:
            raise RowError(f"has a `{keys[0]}` that is not a list with something in it")
        if not all(type(each) is int for each in value):
            return self.with_start(self.encode_conversation(row | {"messages": value}))
        mask = chats.as_list(row.get("attention_mask")) or [1] * len(value)
        if not isinstance(mask, list) or len(mask) != len(value):
            raise RowError("has an `attention_mask` of another length than its ids")
        return list(itertools.compress(value, mask))

    def encode_conversation(self, row: dict[str, Any]) -> list[int]:
        tools = chats.as_list(chats.first_of(row, ("tools",))) or None
        return self.encode_chat(chats.conversation_of(row), tools)

    def with_start(self, ids: list[int]) -> list[int]:
        """Some templates write the start token themselves, and others leave it to the tokenizer."""
        return [self.start, *ids] if self.adds_start and ids[:1] != [self.start] else ids

    def ids_of(self, text: str, **options: bool) -> list[int]:
        check_surrogates(text)
        return list(self.tokenizer(text, verbose=False, **options)["input_ids"])

    def encode_text(self, text: str) -> list[int]:
        ids = self.ids_of(text) if text else []
        return ids[1:] if self.adds_start and ids[1:2] == [self.start] else ids

    def encode_chat(self, messages: list[dict[str, Any]], tools: object) -> list[int]:
        if not self.has_template():
            raise InputError(
                self.model,
                "has no chat template",
                'give one with --template, or use plain text or {"text": "..."} lines',
            )
        messages = list(map(self.with_readable_content, messages))
        try:
            text = self.render(messages, tools)
        except RowError:
            plain = [self.with_readable_content(chats.with_plain_content(m)) for m in messages]
            if plain == messages:
                raise
            return self.encode_chat(plain, tools)
        self.check_roles(messages, tools)
        return self.ids_of(text, add_special_tokens=False)

    def render(self, messages: list[chats.Message], tools: object = None) -> str:
        jinja = need("jinja2")
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tools=tools, tokenize=False, strftime_now=TEMPLATE_DATE.strftime
                )
            )
        except jinja.TemplateSyntaxError as error:
            cause = f"the chat template is malformed on line {error.lineno}"
            raise InputError(
                self.template_source, cause, "correct it, or give another with --template"
            ) from error
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RowError(f"is refused by the chat template: {error}") from error

    def shows(self, content: object) -> bool:
        """A template may skip a form of content, or print it as Python would, without an error."""
        try:
            text = self.render([{"role": "user", "content": content}])
        except RowError:
            return False
        return PROBE in text and not any(f"{mark}{PROBE}{mark}" in text for mark in "'\"")

    @functools.cached_property
    def reads_parts(self) -> bool:
        return self.shows(chats.as_parts(PROBE))

    @functools.cached_property
    def needs_parts(self) -> bool:
        return not self.shows(PROBE) and self.reads_parts

    def with_readable_content(self, message: chats.Message) -> chats.Message:
        if isinstance(message["content"], list) and not self.reads_parts:
            return chats.with_joined_parts(message)
        if isinstance(message["content"], str) and self.needs_parts:
            return message | {"content": chats.as_parts(message["content"])}
        return message

    def check_roles(self, messages: list[chats.Message], tools: object) -> None:
        """Many templates skip a turn whose role they do not know."""
        for turn in messages:
            if turn["role"] in self.shown_roles:
                continue
            probe = self.with_readable_content(turn | {"content": PROBE})
            probed = [probe if each is turn else each for each in messages]
            if PROBE not in self.render(probed, tools):
                raise RowError(f"has the role {turn['role']!r}, which the chat template leaves out")
            self.shown_roles.add(turn["role"])


class TekkenEncoder(Encoder):
    """Mistral's chat formats are code in mistral-common, not templates."""

    adds_start = False

    def __init__(self, file: Path, template: Path | None) -> None:
        if template is not None:
            remedy = "leave out --template, or add the model's tokenizer.json"
            raise InputError(file, "has a chat format that no template can replace", remedy)
        install = "pip install --upgrade mistral-common"
        mistral = need("mistral_common.tokens.tokenizers.mistral", install)
        self.request = need("mistral_common.protocol.instruct.request").ChatCompletionRequest
        try:
            # In this mode, either side may have the last word.
            self.tokenizer = mistral.MistralTokenizer.from_file(
                file, mistral.ValidationMode.agnostic
            )
        except Exception as error:  # A damaged file can fail in any way.
            remedy = f"download it again, and run `{install}`"
            raise InputError(file, f"cannot be read: {error}", remedy) from error

    def has_template(self) -> bool:
        return True

    def encode_text(self, text: str) -> list[int]:
        check_surrogates(text)
        tekken = self.tokenizer.instruct_tokenizer.tokenizer
        return list(tekken.encode(text, bos=True, eos=False)) if text else []

    def encode_chat(self, messages: list[dict[str, Any]], tools: object) -> list[int]:
        try:
            request = self.request.from_openai(messages, tools)
            return list(self.tokenizer.encode_chat_completion(request).tokens)
        except Exception as error:  # Each of its checks has its own kind.
            raise RowError(f"is refused by mistral-common: {error}") from error


def make_encoder(model: str, template: Path | None, trusts_code: bool) -> Encoder:
    tekken, *preferred = (
        Path(model, name) for name in ("tekken.json", "tokenizer.json", "tokenizer.model")
    )
    if tekken.exists() and not any(file.exists() for file in preferred):
        return TekkenEncoder(tekken, template)
    return Encoder(model, template, trusts_code)
