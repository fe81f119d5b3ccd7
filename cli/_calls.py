"""Decoded calls with their call sites, as `show` and `trace --live` print them."""

import os
from collections.abc import Sequence
from typing import Any, TextIO

from ckptscope.decoders.call import DecodedCall
from ckptscope.decoders.render import Formatter
from ckptscope.nvheaders.table import Table
from ckptscope.text import printable
from ckptscope.tracer.capture.meta import TracedProcess
from ckptscope.tracer.sites import Sites

_INDENT = " " * 19


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


class Presenter:
    def __init__(
        self,
        table: Table,
        processes: Sequence[TracedProcess],
        colour: bool,
        verbose: bool = False,
        disassemble: bool = False,
    ) -> None:
        self.formatter = Formatter(table, colour=colour, verbose=verbose)
        self.sites = Sites(processes)
        self.saw_stack = False
        self._disassemble = disassemble

    def _stack(self, call: DecodedCall) -> list[dict[str, Any]]:
        pid, frames = call.record.pid, []
        for address in self.sites.addresses(call.record):
            self.saw_stack = True
            frames.append(self.sites.site(pid, address)._asdict())
            if self._disassemble:
                around = self.sites.instructions(pid, address)
                frames[-1]["instructions"] = [one._asdict() for one in around]
        return frames

    def as_json(self, call: DecodedCall) -> dict[str, Any]:
        stack = self._stack(call)
        return call.as_json() | {"stack": stack} if stack else call.as_json()

    def text(self, call: DecodedCall) -> str:
        lines = []
        for frame in self._stack(call):
            module = f"{os.path.basename(frame['module'])}+" if frame["module"] else ""
            build = f"[{frame['build_id'][:8]}]" if frame["build_id"] else ""
            words = (f"{module}{frame['offset']:#x}", build, frame["function"])
            lines.append(f"at {' '.join(filter(None, words))}")
            around = frame.get("instructions", [])
            made_it = max((i["offset"] for i in around if i["offset"] < frame["offset"]), default=0)
            lines += [
                f"  {'>' if i['offset'] == made_it else ' '} {i['offset']:#x}  {i['text']}"
                for i in around
            ]
        return "\n".join([self.formatter.line(call), *(_INDENT + printable(x) for x in lines)])
