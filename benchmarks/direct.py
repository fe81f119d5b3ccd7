"""The direct path beside the staging path, the stock path and the link.

  engine        a 70 GiB engine: first and later cycles, prepared, parked, and on 2 cores
  stock         the same, and one stock cycle of it too
  random        48 GiB of random data that all changes, against pinned copies
  sizes         from 64 MiB up, against the staging path
  weights=FILE  the bf16 values in FILE, tiled to 32 GiB, against pinned copies
  frameworks    PyTorch, JAX and CuPy: results and throughput, against a plain run;
                or `frameworks=NAME,...` for some of them
  loading       the time that PyTorch takes to load a 7B shape, against a plain run

Times are a bare client's. Each figure is a median of 3, and the data is verified after each cycle.

Usage: python benchmarks/direct.py PART...
"""

import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from timing import act, spread

from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import channel, orders, preload
from ckptscope.experiments.measure.workload import Workload, measure_ceilings
from ckptscope.text import GIB, MIB, size

REPEAT = 3
FRAMEWORKS = ("inference", "inference:expandable", "inference:capturing", "training", "jax", "cupy")


class Cycle(NamedTuple):
    out_s: float
    in_s: float
    host_bytes: int  # more than the program had before its first checkpoint
    shim: Any


class Subject:
    """A process to cycle. `change` alters its data, and `verify` fails unless that is intact."""

    def __init__(
        self, pid: int, change: Callable[[], object], verify: Callable[[], object]
    ) -> None:
        self.pid, self.change, self.verify = pid, change, verify
        self._own_bytes = procfs.memory_bytes(pid, "RssAnon")

    def tell(self, *given: orders.Order) -> Any:
        """Return the shim's status once its background work is over."""
        status = channel.ask(self.pid, *given)
        while status and status.busy:
            time.sleep(0.01)
            status = channel.ask(self.pid)
        return status

    def cycle(self, start: str = "kept", park: bool = False) -> Cycle:
        """`start` is "kept", "cold" or "prepared"."""
        if start != "kept":
            self.tell(orders.RELEASE)
        if start == "prepared":
            self.tell(orders.COPY_AHEAD)
        self.change()
        began = time.perf_counter()
        act(self.pid, Action.LOCK, *([] if park else [Action.CHECKPOINT]))
        if park:
            self.tell(orders.PARK)
        out_s = time.perf_counter() - began
        host_bytes = procfs.memory_bytes(self.pid, "RssAnon") - self._own_bytes
        in_s = act(self.pid, Action.RESTORE, Action.UNLOCK)
        self.verify()
        return Cycle(out_s, in_s, host_bytes, self.tell())

    def measure(self, label: str, repeat: int = REPEAT, **how: Any) -> Cycle:
        """Print the cycles, and return their medians with the last one's status."""
        cycles = [self.cycle(**how) for _ in range(repeat)]
        outs, ins, hosts, shims = zip(*cycles, strict=True)
        both = spread([cycle.out_s + cycle.in_s for cycle in cycles])
        line = (
            f"{label}: {median(outs):.3f} + {median(ins):.3f}, both {both}, host {size(max(hosts))}"
        )
        for phase, done in shims[-1].direct.outcomes.items() if shims[-1] else ():
            if not done.why_not and (phase != "prepare" or how.get("start") == "prepared"):
                line += f"; {phase} {size(done.moved_bytes)} in {done.transfer_ns / 1e9:.3f}"
                line += f" of {done.duration_ns / 1e9:.3f}"
        print(line, flush=True)
        return Cycle(median(outs), median(ins), max(hosts), shims[-1])


def total(cycle: Cycle) -> float:
    return cycle.out_s + cycle.in_s


def under(**settings: int) -> dict[str, str]:
    return preload.environment(
        {f"CKPTSCOPE_{name.upper()}": str(v) for name, v in settings.items()}
    )


@contextmanager
def program(words: list[str], env: dict[str, str] | None) -> Iterator[tuple[int, float, Any]]:
    """One of programs.py: its pid, its loading time, and a function that asks it something."""
    command = [sys.executable, str(Path(__file__).with_name("programs.py")), *words]
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdin and child.stdout
        lines = child.stdout

        def ask(question: str) -> str:
            print(question, file=child.stdin, flush=True)
            answer = lines.readline().strip()
            assert answer, "the program has died"
            return answer

        try:
            ready = next(line for line in lines if line.startswith("ready "))
            yield child.pid, float(ready.split()[1]), ask
        finally:
            child.kill()


@contextmanager
def self_checking(words: list[str], **settings: int) -> Iterator[Subject]:
    with program(words, under(**settings)) as (pid, _, ask):
        wanted = [""]

        def change() -> None:
            ask("change")
            wanted[0] = ask("check")

        def verify() -> None:
            assert ask("check") == wanted[0], "the results have changed"

        yield Subject(pid, change, verify)


@contextmanager
def random_data(length: int, **settings: int) -> Iterator[Subject]:
    with Workload(under(**settings)) as workload:
        workload.resize(length)

        def verify() -> None:
            assert not workload.wrong_words(), "the data has changed"

        yield Subject(workload.pid, workload.refill, verify)


def link() -> tuple[float, float]:
    rates = measure_ceilings()
    print(f"pinned: {rates['pinned_out'] / GIB:.1f} out, {rates['pinned_in'] / GIB:.1f} GiB/s in")
    return rates["pinned_out"], rates["pinned_in"]


def confine(pid: int, cores: int) -> None:
    for tid in procfs.numbered(f"/proc/{pid}/task"):
        os.sched_setaffinity(tid, sorted(os.sched_getaffinity(0))[:cores])


def engine(with_stock: bool = False) -> None:
    with self_checking(["engine"], direct=1, keep=1) as subject:
        first, later = (
            subject.measure("direct, first", start="cold"),
            subject.measure("direct, later"),
        )
        prepared = subject.measure("direct, prepared", start="prepared")
        parked = subject.measure("direct, parked", park=True)
        confine(subject.pid, 2)
        few = subject.measure("direct, later, 2 cores")
    print(
        f"prepared checkpoint / later {prepared.out_s / later.out_s:.2f}; parked / whole "
        f"{total(parked) / total(later):.0%}; 2 cores / all {total(few) / total(later):.2f}"
    )
    with self_checking(["engine"], keep=1) as subject:
        old_first, old = (
            subject.measure("staging, first", start="cold"),
            subject.measure("staging, later"),
        )
        print(
            f"direct is {total(old) / total(later):.2f} times as fast later, "
            f"{total(old_first) / total(first):.2f} at first, in "
            f"{later.host_bytes / old.host_bytes:.0%} of the host memory",
            flush=True,
        )
        if with_stock:
            subject.tell(orders.Order("CKPTSCOPE_FAST", "0"))
            subject.measure("stock", repeat=1, start="cold")


def random() -> None:
    out, back = link()
    with random_data(48 * GIB, direct=1, keep=1) as subject:
        subject.measure("48 GiB, first", repeat=1)
        cycle = subject.measure("48 GiB, kept")
    held = cycle.shim.direct.tracked_bytes + cycle.shim.outcomes["restore"].copied_bytes
    shares = held / cycle.out_s / out, held / cycle.in_s / back
    print("whole phases: {:.0%} of pinned out, {:.0%} in".format(*shares))


def sizes() -> None:
    for length in (64 * MIB, 512 * MIB, 4 * GIB):
        with random_data(length, keep=1) as staged, random_data(length, direct=1, keep=1) as direct:
            for start in ("cold", "kept"):
                old = staged.measure(f"{size(length)} staging, {start}", start=start)
                new = direct.measure(f"{size(length)} direct, {start}", start=start)
                print(f"  direct takes {(total(new) - total(old)) * 1000:+.0f} ms")


def weights(path: str) -> None:
    rates = link()
    with self_checking(["weights", path], direct=1, keep=1) as subject:
        subject.measure("weights, first", repeat=1)
        cycles = [subject.measure("weights, kept", repeat=1) for _ in range(REPEAT)]
    for phase, pinned in zip(("checkpoint", "restore"), rates, strict=True):
        done = [cycle.shim.direct.outcomes[phase] for cycle in cycles]
        data = done[0].total_bytes - done[0].zero_bytes - done[0].unchanged_bytes
        speed = data / median(each.transfer_ns for each in done) * 1e9
        print(
            f"{phase}: {size(data)} as {done[0].moved_bytes / data:.1%}, "
            f"at {speed / GIB:.1f} GiB/s, {speed / pinned:.2f} times a pinned copy"
        )


def framework(words: list[str]) -> None:
    hashes: dict[bool, list[str]] = {False: [], True: []}
    rates, loads = [], []
    for direct, seen in hashes.items():
        with program(words, under(direct=1, keep=1) if direct else None) as (pid, load_s, ask):
            subject = Subject(pid, lambda: ask("change"), lambda to=seen: to.append(ask("check")))
            loads.append(load_s)
            rates.append(median(float(ask("rate")) for _ in range(REPEAT)))
            for park in (True, False):
                if direct:
                    shim = subject.cycle(park=park).shim
                    rates.append(median(float(ask("rate")) for _ in range(REPEAT)))
                else:
                    subject.change()
                    subject.verify()
    ours, left = shim.direct.outcomes["checkpoint"], shim.outcomes["checkpoint"].copied_bytes
    plain, fresh, parked, cycled = rates
    print(
        f"{':'.join(words)}: results {'identical' if hashes[True] == hashes[False] else 'DIFFER'}; "
        f"{size(ours.total_bytes)} direct, {size(left)} left to the driver with its context "
        f"({ours.total_bytes / (ours.total_bytes + left):.1%}); "
        f"throughput {fresh / plain - 1:+.2%}, {parked / plain - 1:+.2%} after a park, "
        f"and {cycled / plain - 1:+.2%} after a whole cycle; "
        f"one loading {loads[1]:.2f} s against {loads[0]:.2f}",
        flush=True,
    )


def loading() -> None:
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(REPEAT):
        for direct, seen in seconds.items():
            with program(["inference"], under(direct=1) if direct else None) as (_, load_s, _):
                seen.append(load_s)
    print(f"loading: {spread(seconds[True])}, against {spread(seconds[False])} in a plain run")


def frameworks(names: str = ",".join(FRAMEWORKS)) -> None:
    main([f"framework={name}" for name in names.split(",")])


def main(parts: list[str]) -> None:
    known: dict[str, Callable[..., None]] = {
        f.__name__: f for f in (engine, random, sizes, weights, frameworks, loading)
    }
    known |= {"stock": lambda: engine(True), "framework": lambda name: framework(name.split(":"))}
    failed = False
    for name, *arguments in (part.split("=", 1) for part in parts):
        try:
            known[name](*arguments)
        except Exception:  # GPU time is dear, so the other parts still run
            traceback.print_exc()
            failed = True
    if failed or not parts:
        raise RuntimeError("A part has failed." if parts else __doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
