"""Reads a call in OpenAI's form, as far as routing and metering need. All else stays as written. Pure."""

import itertools
import re
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from moorage.api.v1alpha1.language_models import InferencePath
from moorage.errors import InputError
from moorage.functions.decisions.balancing import BLOCK_BYTES, MOST_BLOCKS, prefix_blocks

BYTES_IN_A_TOKEN = 4
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_PROMPT_FIELDS = ("tools", "instructions", "messages", "input", "prompt")
"""In the order in which an engine lays them out."""
# Parsing more would hold up other calls. Past these, the bytes count as they were written.
_LONGEST_SPLIT_BYTES = 2 * 2**20
_LONGEST_PARSED_BYTES = 2**14
_MOST_FIELDS = 200_000
"""Reading a million would hold up every other call for a second."""
_LIST_OF_OBJECTS = re.compile(rb"\[\s*\{")
_ASK_FOR_USAGE = {"include_usage": True, "continuous_usage_stats": True}

_Limit = Annotated[int, Meta(le=2**40)] | None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Settings(msgspec.Struct):
    model: str
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None
    max_output_tokens: _Limit = None
    n: _Limit = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None


class _Conversation(msgspec.Struct):
    id: str


_NO_OPTIONS = _StreamOptions()
_SETTINGS = frozenset(_Settings.__struct_fields__)
_read_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_read_settings = msgspec.json.Decoder(_Settings).decode
_read_list = msgspec.json.Decoder(list[Raw]).decode
_read_any = msgspec.json.Decoder().decode
_write_sorted = msgspec.json.Encoder(order="sorted").encode


class Prompt:
    """It lives as long as its call, and is never stored or logged."""

    def __init__(self, path: str, body: bytes, session: str = "") -> None:
        """Raises InputError, which quotes nothing of the body."""
        if len(body) > _MOST_FIELDS and body.count(b":") > _MOST_FIELDS:
            raise InputError(f"the body has over {_MOST_FIELDS} fields, counted by its colons")
        try:
            self._fields = fields = _read_fields(body)
            # The prompt is nearly all of the body, and is not gone through a second time.
            given = {name: raw for name, raw in fields.items() if name in _SETTINGS}
            self._settings = settings = _read_settings(msgspec.json.encode(given))
            self._stream_options = _read_fields(given["stream_options"]) if settings.stream_options else {}
        except msgspec.ValidationError as error:
            raise InputError(f"the body is not a call in OpenAI's form: {error}") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise InputError("the body is not JSON") from None
        except RecursionError:
            raise InputError("the body nests too deeply") from None
        self.model = settings.model
        self.path = path
        self._session = session
        options = settings.stream_options or _NO_OPTIONS
        self._needs_usage_option = bool(settings.stream) and path != InferencePath.RESPONSES
        self.shows_final_usage = bool(options.include_usage) or not self._needs_usage_option
        self.shows_running_usage = bool(options.continuous_usage_stats) or not self._needs_usage_option
        self._texts = [fields[name] for name in _PROMPT_FIELDS if name in fields]
        self.input_tokens = sum(map(len, self._texts)) // BYTES_IN_A_TOKEN + 1
        """An estimate."""

    @property
    def most_output_tokens(self) -> int | None:
        settings = self._settings
        if self.path == InferencePath.EMBEDDINGS:
            return 0
        # Engines differ in which of these they obey.
        limits = (settings.max_completion_tokens, settings.max_output_tokens, settings.max_tokens)
        largest = max(limit or 0 for limit in limits)
        return largest * max(settings.n or 1, 1) if largest > 0 else None

    def for_engine(self) -> bytes:
        """Always written anew, or the engine might take the other of a repeated key."""
        fields: dict[str, Any] = {**self._fields, "model": self.model}
        if self._needs_usage_option:
            fields["stream_options"] = {**self._stream_options, **_ASK_FOR_USAGE}
        return msgspec.json.encode(fields)

    def blocks(self) -> list[int]:
        """Calls of one session count as one prompt, whatever they say."""
        session = self._settings.prompt_cache_key or self._conversation() or self._session
        if session:
            return [hash((self.model, session))] * min(
                self.input_tokens * BYTES_IN_A_TOKEN // BLOCK_BYTES + 1, MOST_BLOCKS
            )
        parts = itertools.chain.from_iterable(map(_parts, self._texts))
        return prefix_blocks((self.model, self._settings.cache_salt), parts)

    def _conversation(self) -> str:
        if "conversation" not in self._fields:
            return ""
        try:
            named = msgspec.json.decode(self._fields["conversation"], type=str | _Conversation)
        except UNREADABLE:
            return ""
        return named.id if isinstance(named, _Conversation) else str(named)


def _parts(raw: Raw) -> Iterable[bytes | memoryview]:
    """Each message by itself, in one spelling whatever its spacing, escapes and order of keys."""
    text = memoryview(raw)
    if len(text) > _LONGEST_SPLIT_BYTES or not _LIST_OF_OBJECTS.match(text):
        return [text]
    try:
        return map(_canonical, _read_list(raw)[:MOST_BLOCKS])
    except UNREADABLE:
        return [text]


def _canonical(raw: Raw) -> bytes | memoryview:
    if len(raw) > _LONGEST_PARSED_BYTES:
        return memoryview(raw)
    try:
        return _write_sorted(_read_any(raw))
    except UNREADABLE:
        return memoryview(raw)
