"""Real requests, by which a server shows that it computes as it did before a swap or a save."""

from contextlib import suppress
from typing import NamedTuple

from ckptscope.serving.machine.server import Server

LONGEST_S = 300.0
_BRIEFLY = {"max_tokens": 4, "temperature": 0}
_QUESTIONS: dict[str, dict[str, object]] = {
    "/v1/completions": {"prompt": "One, two, three,"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Count to three."}]},
}


class Question(NamedTuple):
    """A request that makes the server use its GPUs, which its `ready` path seldom does."""

    path: str
    body: dict[str, object]

    def answer_of(self, server: Server) -> str | None:
        with suppress(LookupError, TypeError):
            choice = server.ask(self.path, self.body, LONGEST_S)["choices"][0]
            return str(choice["text"] if "text" in choice else choice["message"])
        return None


def find(server: Server) -> Question | None:
    """Return one that the server answers, which it has then done once."""
    name = server.model.served_as or server.model.name
    with suppress(LookupError, TypeError):
        name = server.ask("/v1/models")["data"][0]["id"]
    asked = (Question(path, {"model": name, **_BRIEFLY, **q}) for path, q in _QUESTIONS.items())
    return next((one for one in asked if one.answer_of(server) is not None), None)
