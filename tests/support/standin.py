"""Build the stand-in driver, and run programs and ckptscope against it."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
CFLAGS = ["-O2", "-g", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE"]
CKPTSCOPE = [sys.executable, "-m", "ckptscope"]
TARGET = [sys.executable, str(ROOT / "tests" / "support" / "target.py")]
MIB = 1 << 20


def compile_c(output, *arguments, compiler="cc"):
    subprocess.run([compiler, *CFLAGS, "-o", output, *arguments], check=True)
    return output


def build(folder, *extra_flags):
    """libcuda (under a versioned name, like the real one), NVML and the "kernel module"."""
    source = ROOT / "tests" / "standin"
    shared = ["-shared", "-fPIC", "-fno-builtin", "-U_FORTIFY_SOURCE", "-pthread"]
    apart = {"kernel.c": "kernel.so", "nvml.c": "libnvidia-ml.so.1"}
    for name, library in apart.items():
        compile_c(folder / library, *shared, source / name)
    driver = [path for path in source.glob("*.c") if path.name not in apart]
    flags = ["-Wl,-soname,libcuda.so.1,-Bsymbolic", *extra_flags]
    compile_c(folder / "libcuda.so.580.142", *shared, *flags, *driver)
    (folder / "libcuda.so.1").symlink_to("libcuda.so.580.142")
    return folder


def plain_environment():
    """Ours without the user's settings, but with this test process's own ledger."""
    settings = {k for k in os.environ if k.startswith("CKPTSCOPE_")} - {"CKPTSCOPE_RUNTIME_DIR"}
    return {k: v for k, v in os.environ.items() if k not in settings}


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


class Target:
    """support/target.py: a CUDA program that runs the Python it is sent."""

    def __init__(self, popen):
        self.popen = popen
        self.pid = int(popen.stdout.readline())

    def send(self, code):
        self.popen.stdin.write(code + "\n")
        self.popen.stdin.flush()

    def ask(self, code):
        self.send(code)
        return self.popen.stdout.readline().strip()

    def intact(self):
        return self.ask("check()") == "0"

    def threads(self):
        names = []
        for task in Path(f"/proc/{self.pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):  # it ended meanwhile
                names.append((task / "comm").read_text().strip())
        return sorted(names)

    def finish(self):
        self.popen.stdin.close()
        return self.popen.wait(30)


class World:
    """One test's stand-in GPU; tests/standin/standin.h lists the files that steer it."""

    def __init__(self, libraries, folder):
        self.folder = folder
        self.started = []
        self.env = {
            **plain_environment(),
            "STANDIN_DIR": str(folder),
            "LD_LIBRARY_PATH": str(libraries),
            "LD_PRELOAD": str(libraries / "kernel.so"),
        }

    def popen(self, command, env=None, **options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **options}
        popen = subprocess.Popen(
            list(map(str, command)), env=self.env | (env or {}), start_new_session=True, **options
        )
        self.started.append(popen)
        return popen

    def start(self, *under, mib=16, **options):
        """A target with `mib` of data, under the given ckptscope command if there is one."""
        prefix = [*CKPTSCOPE, *under, "--"] if under else []
        return Target(self.popen([*prefix, *TARGET, mib], **options))

    def run(self, command, env=None, **options):
        command, env = list(map(str, command)), self.env | (env or {})
        return subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=100, **options
        )

    def ckptscope(self, *arguments, status=0, **options):
        done = self.run([*CKPTSCOPE, *arguments], **options)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    def set(self, name, value):
        scratch = self.folder / f"scratch.{threading.get_ident()}"
        scratch.write_text(str(value))
        scratch.rename(self.folder / name)

    def faults(self, *words, pid=None):
        self.set(f"faults.{pid}" if pid else "faults", " ".join(words))

    def holding(self):
        """Wait until a "hold-" fault has stopped a process in mid-copy, and return its pid."""
        marker = wait_for(lambda: next(self.folder.glob("holding.*"), None))
        marker.unlink()
        return int(marker.suffix[1:])

    def commands(self, pid):
        """Every command that reached the driver in that process."""
        log = (self.folder / f"commands.{pid}").read_bytes()
        return [log[at : at + 2064] for at in range(0, len(log), 2064)]

    def close(self):
        for popen in self.started:
            with suppress(ProcessLookupError, BrokenPipeError), popen:
                os.killpg(popen.pid, 9)
