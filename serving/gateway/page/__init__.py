"""The live page: one response, which may run only the script and the style that it came with."""

import base64
import functools
import hashlib
from importlib import resources

from aiohttp import web


@functools.cache
def _assembled() -> tuple[str, str]:
    """The page and its content security policy."""
    html, style, *scripts = (
        resources.files(__name__).joinpath(name).read_text("utf-8")
        for name in ("page.html", "page.css", "drawing.js", "asking.js")
    )
    script = "\n".join(('"use strict";', *scripts))

    def source(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    policy = (
        f"default-src 'none'; script-src {source(script)}; style-src {source(style)}; "
        "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
    )
    html = html.replace("<style></style>", f"<style>{style}</style>")
    return html.replace("<script></script>", f"<script>{script}</script>"), policy


async def serve(request: web.Request) -> web.Response:
    html, policy = _assembled()
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}
    return web.Response(text=html, content_type="text/html", headers=headers)
