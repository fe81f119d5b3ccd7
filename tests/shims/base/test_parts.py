"""The shim's parts by themselves, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ckptscope.checkpoint.shim import preload
from support.standin import MIB, ROOT, compile_c

SHIMS = ROOT / "shims"
PARTS = [SHIMS / "staging/pool.c", *SHIMS.glob("base/*.c")]
CORES = len(os.sched_getaffinity(0))


@pytest.fixture(scope="module")
def harness(tmp_path_factory, asan_runtime):
    program = compile_c(
        tmp_path_factory.mktemp("harness") / "harness",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        f"-I{SHIMS}",
        Path(__file__).with_name("harness.c"),
        *PARTS,
    )
    # Raw threads share one thread's sanitizer state, which rules out its fake stacks.
    env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}

    def run(*arguments):
        done = subprocess.run(
            [program, *arguments], env=env, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.mark.parametrize(
    ("name", "flag"), [("avx512", "avx512f"), ("avx2", "avx2"), ("portable", "")]
)
def test_every_copy_routine_on_odd_sizes_and_alignments(harness, name, flag):
    if flag not in Path("/proc/cpuinfo").read_text():
        pytest.skip(f"this CPU has no {flag}")
    assert harness("copies", name) == name


def test_no_worker_sleeps_through_the_order_to_quit(harness):
    assert harness("naps") == ""


def test_trimming_drops_zeros_and_keeps_every_lone_byte(harness):
    assert harness("trimming") == ""


def machine(harness, root, cgroup, files):
    files = {"proc/self/cgroup": cgroup, "proc/meminfo": "MemAvailable:   1048576 kB\n", **files}
    for name, content in files.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return tuple(map(int, harness("machine", root).split()))


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n"}, CORES),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "150000 100000\n"}, 1),
        ("0::/not/in/the/container\n", {"cpu.max": "20000 100000\n"}, 1),
        (
            "2:cpu,cpuacct:/a\n",
            {"cpu/a/cpu.cfs_quota_us": "100000", "cpu/a/cpu.cfs_period_us": "100000"},
            1,
        ),
        (
            "2:cpu,cpuacct:/a\n",
            {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "100000"},
            CORES,
        ),
        (
            "3:cpuset:/a\n",
            {"cpu/a/cpu.cfs_quota_us": "100000", "cpu/a/cpu.cfs_period_us": "100000"},
            CORES,
        ),
    ],
)
def test_cores_follow_the_cpu_quota(harness, tmp_path, cgroup, files, cores):
    assert machine(harness, tmp_path, cgroup, files)[0] == cores


@pytest.mark.parametrize(
    ("cgroup", "files", "room"),
    [
        ("0::/a\n", {"a/memory.max": "max\n", "a/memory.current": "5\n"}, 1024 * MIB),
        (
            "0::/a/b\n",
            {
                "a/memory.max": "1000",
                "a/memory.current": "900",
                "a/memory.stat": "anon 9\ninactive_file 30\nactive_file 5\n",
            },
            135,
        ),
        ("0::/a\n", {"a/memory.max": "1000", "a/memory.current": "1200"}, 0),
        (
            "4:memory:/a\n",
            {"memory/a/memory.limit_in_bytes": "500", "memory/a/memory.usage_in_bytes": "100"},
            400,
        ),
    ],
)
def test_headroom_follows_the_memory_limit(harness, tmp_path, cgroup, files, room):
    assert machine(harness, tmp_path, cgroup, files)[1] == room


def test_the_shim_builds_for_aarch64(tmp_path):
    compiler = "cc" if platform.machine() == "aarch64" else "aarch64-linux-gnu-gcc"
    if not shutil.which(compiler) and not os.environ.get("CI"):
        pytest.skip(f"needs {compiler}")
    library = compile_c(
        tmp_path / "shim.so",
        "-shared",
        "-fPIC",
        f"-I{SHIMS}",
        *SHIMS.glob("*/*.c"),
        compiler=compiler,
    )
    assert library.read_bytes()[18] == 183  # EM_AARCH64


def test_the_shim_needs_only_glibc_2_17_and_interposes_little():
    listing = subprocess.check_output(
        ["readelf", "-W", "-d", "--dyn-syms", preload.library()], text=True
    )
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", listing)) <= 17
    assert set(re.findall(r"NEEDED.*\[(lib.*)\]", listing)) <= {
        "libc.so.6",
        "libdl.so.2",
        "libpthread.so.0",
    }
    exported = re.findall(r"FUNC +GLOBAL +DEFAULT +\d+ (\w+)", listing)
    interposed = {name for name in exported if not name.startswith(("ckptscope_", "_"))}
    opens = {f"{name}{bits}" for name in ("open", "openat", "fopen") for bits in ("", "64")}
    assert interposed == {"ioctl", "pthread_create", "syscall", "connect", *opens}
