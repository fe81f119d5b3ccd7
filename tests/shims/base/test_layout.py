"""shims/base/layout.h and Python must mean the same numbers and the same bytes."""

import subprocess

from ckptscope.checkpoint.driver import protocol
from ckptscope.checkpoint.shim import channel
from ckptscope.checkpoint.shim.codes import Code
from ckptscope.tracer import segments, sites, sizes
from ckptscope.tracer.capture import records
from support.standin import ROOT, compile_c

C_NAMES = {"errno": "error"}


def members(prefix, enum, *only_in_python):
    found = enum.__members__.items()
    return {prefix + name: int(value) for name, value in found if name not in only_in_python}


def expected():
    values = {
        **members("KIND_", records.Kind, "PHASE"),
        **members("STEP_", records.Step),
        **members("FLAG_", records.Flag),
        **members("TAG_", records.Tag, "CALLERS"),
        **members("DESCRIPTION_", segments.Description),
        **members("SIZE_OF_", sizes.SizeOf),
        **members("OP_", protocol.Op),
        **members("ACTION_", protocol.Action),
        "COMMAND_SIZE": protocol.COMMAND_SIZE,
        "REPLY_SIZE": protocol.REPLY.size,
        "STATE_CHECKPOINTED": protocol.STATES.index("checkpointed"),
        "CONTROL_OFFSET": channel.OFFSET,
        "CONTROL_MAGIC": channel.MAGIC.decode().removesuffix("\0"),
        "CONTROL_REPLY_MAGIC": channel.REPLY_MAGIC.decode().removesuffix("\0"),
        "CONTROL_MORE": channel.MORE.decode().removesuffix("\0"),
        "sizeof(struct page_header)": channel.PAGE_HEADER.size,
        **members("CODE_", Code),
        "SEGMENT_MAGIC": segments.MAGIC.decode(),
        "SEGMENT_VERSION": segments.VERSION,
        "TAG_BUILD_ID": segments.TAG_BUILD_ID,
        "SIZES_FILE": sizes.FILE_NAME,
        "sizeof(struct row)": records.ROW.itemsize,
        "sizeof(struct part)": records.PART.size,
        "sizeof(struct segment_header)": segments.HEADER.size,
        "sizeof(struct size_entry)": sizes.ENTRY.size,
        "sizeof(struct caller)": sites.CALLER.size,
        "sizeof(struct stack_word)": sites.STACK_WORD.size,
        "offsetof(struct segment_header, dropped)": segments.HEADER.size - 8,
    }
    for name, (dtype, offset) in records.ROW.fields.items():
        field = C_NAMES.get(name, name)
        values[f"offsetof(struct row, {field})"] = offset
        values[f"sizeof((struct row *)0)->{field}"] = dtype.itemsize
    return values


def test_c_and_python_agree(tmp_path):
    values = expected()
    prints = "".join(
        f"puts({c});" if isinstance(value, str) else f'printf("%ld\\n", (long)({c}));'
        for c, value in values.items()
    )
    source = tmp_path / "layout.c"
    headers = '#include <stddef.h>\n#include <stdio.h>\n#include "base/layout.h"\n'
    headers += '#include "control/order.h"\n'
    source.write_text(f"{headers}int main(void) {{ {prints} }}")
    program = compile_c(tmp_path / "layout", f"-I{ROOT / 'shims'}", source)
    printed = subprocess.check_output([program], text=True).splitlines()
    assert dict(zip(values, printed, strict=True)) == {c: str(v) for c, v in values.items()}
