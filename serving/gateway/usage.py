"""What an answer says of itself as it passes: its id, its first token, and its counts of tokens.

It is searched rather than parsed, so nothing is held back. Text within a JSON string cannot match,
since its quotes are escaped.
"""

import re
import time

from ckptscope.serving.exchange import Event, Headers

_OVERLAP = 160  # a match may span two parts
_COUNT = re.compile(
    rb'"((?:prompt|completion|output|(?:cache_read_|cache_creation_)?input)_tokens'
    rb'|(?:prompt|cache|predicted)_n)": ?(\d{1,12})'
)
_TOKEN = re.compile(
    rb'"(?:content|text|delta|reasoning|reasoning_content|thinking|arguments|partial_json)": ?"[^"]'
)
_RESPONSE_ID = re.compile(rb'"id": ?"(resp[\w-]{1,128})"')
# The counts that add up to a figure: OpenAI's, Anthropic's, and then llama.cpp's own.
_FIGURES = {
    "input_tokens": (
        (b"prompt_tokens",),
        (b"input_tokens", b"cache_read_input_tokens", b"cache_creation_input_tokens"),
        (b"prompt_n", b"cache_n"),
    ),
    "output_tokens": ((b"completion_tokens",), (b"output_tokens",), (b"predicted_n",)),
}


class Usage:
    """Watches one answer. `began` is when its request came, by `time.monotonic`."""

    def __init__(self, headers: Headers, began: float, wants_id: bool = False) -> None:
        kind = next((value for name, value in headers if name.lower() == "content-type"), "")
        self.response_id: str | None = None
        self._is_stream = kind.startswith("text/event-stream")
        self._is_text = self._is_stream or "json" in kind
        self._began, self._wants_id = began, wants_id
        self._first_token_s: float | None = None
        self._counts: dict[bytes, bytes] = {}
        self._has_usage = False
        self._tail = b""

    def see(self, part: bytes) -> None:
        if not self._is_text:
            return
        text = self._tail + part
        self._tail = text[-_OVERLAP:]
        if self._is_stream and self._first_token_s is None and _TOKEN.search(text):
            self._first_token_s = round(time.monotonic() - self._began, 4)
        if self._wants_id and not self.response_id and (found := _RESPONSE_ID.search(text)):
            self.response_id = found[1].decode()
        self._has_usage = self._has_usage or b'"usage"' in text or b'"timings"' in text
        if self._has_usage and (b'_tokens"' in text or b'_n"' in text):
            self._counts.update(_COUNT.findall(text))

    def figures(self) -> Event:
        """Return those that the answer gave. None is estimated."""
        found: Event = {}
        if self._first_token_s is not None:
            found["first_token_s"] = self._first_token_s
        for figure, ways in _FIGURES.items():
            if names := next((names for names in ways if names[0] in self._counts), None):
                found[figure] = sum(int(self._counts.get(name, 0)) for name in names)
        return found
