"""Small libraries that are shaped like libcuda's file, for `protocol inspect`."""

from ckptscope.experiments.protocol import inspection
from support.standin import compile_c

GOOD_STUB = "cmpl $0x321cba00, mark(%rip); je 1f; push %rbp; call *slot(%rip); pop %rbp; 1: ret"
IMPORTS = ("ioctl", "read", "write", "mmap64", "munmap", "memcpy")


def build(path, stubs=(), imports=IMPORTS, api=inspection.CHECKPOINT_API, soname="libcuda.so.1"):
    """`stubs` gives other code for some functions, or None to leave them out."""
    bodies = dict.fromkeys([*inspection.STUBS, *api, *inspection.CALLED], GOOD_STUB)
    bodies |= dict(stubs)
    bodies["cuInit"] = "; ".join([GOOD_STUB, *(f"call {name}@PLT" for name in imports)])
    lines = [f".globl {name}; {name}: {body}" for name, body in bodies.items() if body]
    lines += [
        ".data",
        ".balign 8",
        "mark: .quad 0",
        "slot: .quad 0",
        ".section .rodata",
        "sealed: .quad 0",
    ]
    lines += ['.string "/nvidia-application-profiles-601.12.03-rc"', '.section .note.GNU-stack,""']
    (source := path.with_name("library.s")).write_text("\n".join([*lines, ""]))
    return compile_c(path, "-shared", f"-Wl,-soname,{soname},--build-id", source)
