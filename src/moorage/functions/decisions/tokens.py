"""Counts a call's tokens from its reply, while that passes. Pure.

The engine's own count is taken wherever there is one. A stream is made to carry it, and whatever of that the
caller did not ask for is taken out again.
"""

from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Raw

from moorage.functions.decisions.prompts import BYTES_IN_A_TOKEN, UNREADABLE, Prompt

_MOST_HELD_BYTES = 32 * 2**20
_Count = Annotated[int, Meta(ge=0, le=2**32)] | None


class Tokens(NamedTuple):
    input: int
    cached: int
    output: int
    is_estimate: bool = False


class _Details(msgspec.Struct):
    cached_tokens: _Count = None


class _Usage(msgspec.Struct):
    """Responses have the second name of each."""

    prompt_tokens: _Count = None
    input_tokens: _Count = None
    completion_tokens: _Count = None
    output_tokens: _Count = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None

    def tokens(self) -> Tokens:
        details = self.prompt_tokens_details or self.input_tokens_details or _Details()
        return Tokens(
            self.prompt_tokens or self.input_tokens or 0,
            details.cached_tokens or 0,
            self.completion_tokens or self.output_tokens or 0,
        )


class _Response(msgspec.Struct):
    usage: _Usage | None = None


class _Event(msgspec.Struct):
    usage: _Usage | None = None
    response: _Response | None = None
    choices: list[Raw] | None = None
    type: str = ""


_read_whole = msgspec.json.Decoder(_Response).decode
_read_event = msgspec.json.Decoder(_Event).decode
_read_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class ReplyMeter:
    """For a reply that is one JSON document."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._held = bytearray()
        self._size = 0
        self.has_output = False

    def feed(self, chunk: bytes) -> bytes:
        """Returns what to pass on. An empty chunk is the end."""
        self._size += len(chunk)
        self.has_output = self._size > 0
        if self._size <= _MOST_HELD_BYTES:
            self._held += chunk
        return chunk

    def tokens(self) -> Tokens:
        try:
            usage = _read_whole(self._held).usage
        except UNREADABLE:
            usage = None
        if usage:
            return usage.tokens()
        most = self._prompt.most_output_tokens
        output = self._size // BYTES_IN_A_TOKEN
        return Tokens(self._prompt.input_tokens, 0, output if most is None else min(output, most), True)


class StreamMeter(ReplyMeter):
    """For server-sent events, which may be cut anywhere."""

    def __init__(self, prompt: Prompt) -> None:
        super().__init__(prompt)
        self._usage: _Usage | None = None
        self._pieces = 0
        self._drops_blank_line = False
        self._withheld: dict[str, Raw] = {}
        """The last chunk whose usage was taken out, while the caller is still owed a total."""

    def feed(self, chunk: bytes) -> bytes:
        self._held += chunk
        end = chunk.rfind(b"\n") + 1
        if chunk and not end and len(self._held) < _MOST_HELD_BYTES:
            return b""
        complete = len(self._held) - (len(chunk) - end if end else 0)
        lines = bytes(self._held[:complete]).splitlines(keepends=True)
        del self._held[:complete]
        shown = b"".join(map(self._line, lines))
        return shown if chunk else shown + self._owed_total()

    def tokens(self) -> Tokens:
        """Without the engine's count, each piece of the answer is taken for a token."""
        if self._usage:
            return self._usage.tokens()
        return Tokens(self._prompt.input_tokens, 0, self._pieces, True)

    def _line(self, line: bytes) -> bytes:
        follows_dropped, self._drops_blank_line = self._drops_blank_line, False
        if not line.startswith(b"data:"):
            return b"" if follows_dropped and line.isspace() else line
        data = line[len(b"data:") :]
        try:
            event = _read_event(data)
        except UNREADABLE:
            return self._owed_total() + line if data.strip() == b"[DONE]" else line
        if event.choices or event.type.endswith(".delta"):
            self._pieces += 1
            self.has_output = True
        self._usage = event.usage or (event.response and event.response.usage) or self._usage
        if event.usage is None:
            return line
        if not event.choices:
            self._withheld = {}
            # A client that did not ask for this chunk reads choices[0] of every one.
            self._drops_blank_line = not self._prompt.shows_final_usage
            return b"" if self._drops_blank_line else line
        if self._prompt.shows_running_usage:
            return line
        # A client that adds up the usage of all chunks would count running totals many times over.
        fields = _read_fields(data)
        if self._prompt.shows_final_usage:
            self._withheld = fields
        rest = {name: raw for name, raw in fields.items() if name != "usage"}
        return b"data: " + msgspec.json.encode(rest) + line[len(line.rstrip()) :]

    def _owed_total(self) -> bytes:
        """Some engines put the total in their last piece. OpenAI's is a chunk of its own."""
        if not self._withheld:
            return b""
        total = {**self._withheld, "choices": []}
        self._withheld = {}
        return b"data: " + msgspec.json.encode(total) + b"\n\n"
