"""The systemd unit, with the test as systemd, and the image without the analysis libraries."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tomllib
import urllib.request
from importlib import metadata

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ckptscope.checkpoint.host import procfs
from support.gateway import MODEL_MIB, model, room_for
from support.standin import CKPTSCOPE, ROOT, wait_for

ONLY_THESE = """
import sys

class Absent:
    def find_spec(self, name, path=None, target=None):
        if name in {absent!r}:
            raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)

sys.meta_path.insert(0, Absent())
"""


@pytest.fixture
def unit(tmp_path):
    """The unit, with its program and its folders where the test has them."""
    (program := tmp_path / "ckptscope").write_text(f'#!/bin/sh\nexec {shlex.join(CKPTSCOPE)} "$@"')
    program.chmod(0o755)
    text = (ROOT / "examples" / "systemd" / "ckptscope.service").read_text()
    (state := tmp_path / "state").mkdir()
    text = re.sub("/(opt/ckptscope/bin|etc/ckptscope)", str(tmp_path), text)
    text = text.replace("/var/lib/ckptscope", str(state))
    (path := tmp_path / "ckptscope.service").write_text(text)
    return path


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_finds_nothing_wrong_with_the_unit(unit):
    def complaints():
        command = ["systemd-analyze", "verify", unit]
        said = subprocess.run(command, capture_output=True, text=True).stderr
        return [line for line in said.splitlines() if unit.name in line]

    assert complaints() == []
    unit.write_text(unit.read_text().replace("KillMode=process", "KillMode=none-such"))
    assert complaints()


def test_the_unit_starts_reloads_survives_a_crash_and_stops(world, serve, unit, tmp_path):
    def values(name):
        return re.findall(rf"(?m)^{name}=(.*)", unit.read_text())

    def configure(**models):
        (tmp_path / "models.yaml").write_text(yaml.safe_dump({"listen": ":0", "models": models}))

    def await_news(words):
        while words not in manager.recv(4096).decode().splitlines():
            pass

    def start():
        with (log := tmp_path / "journal").open("w") as journal:
            main = world.popen(shlex.split(*values("ExecStart")), env, stdout=journal)
        await_news("READY=1")
        return main, wait_for(lambda: re.search(r'"url": "(.*?)"', log.read_text()))[1]

    def reload():
        lines = (line.replace("$MAINPID", str(main.pid)) for line in values("ExecReload"))
        return all(world.run(shlex.split(line), env=env).returncode == 0 for line in lines)

    def rows():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"{url}/status"
        ) as r:
            return json.load(r)["models"]

    env = dict(each.split("=") for each in values("Environment"))
    env["NOTIFY_SOCKET"] = f"@{tmp_path}"[:100]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{env['NOTIFY_SOCKET'][1:]}")
        manager.settimeout(90)
        configure(a=model(MODEL_MIB, pin=True))
        main, url = start()
        pid = wait_for(lambda: (row := rows()["a"])["state"] == "running" and row["pid"])
        configure(a=model(MODEL_MIB, pin="maybe"))
        assert not reload()
        configure(a=model(MODEL_MIB, pin=True), b=model())
        assert reload()
        wait_for(lambda: "b" in rows())
        assert values("KillMode") == ["process"]  # so systemd too would leave the server alone
        main.kill()
        main.wait()
        main, url = start()
        assert wait_for(lambda: rows()["a"]["pid"]) == pid
        main.send_signal(signal.SIGTERM)
        await_news("STOPPING=1")
        assert main.wait(60) == 0
        wait_for(lambda: not (left := procfs.stat(pid)) or left.state == "Z")


def with_their_needs(names):
    found = set(map(canonicalize_name, names))
    for needs in (metadata.requires(name) or () for name in names):
        wanted = [r for r in map(Requirement, needs) if not r.marker or r.marker.evaluate()]
        found |= with_their_needs([each.name for each in wanted])
    return found


def test_the_guides_image_serves_and_swaps_with_only_its_libraries(world, serve, tmp_path):
    guide = (ROOT / "docs" / "guides" / "container.md").read_text()
    named = re.search(r"pip install (\w.*)\nENTRYPOINT", guide)[1].split()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert named == [Requirement(each).name for each in extras["serve"]]
    present = with_their_needs(named) | {"ckptscope"}
    absent = {
        module
        for module, owners in metadata.packages_distributions().items()
        if not present & {*map(canonicalize_name, owners)}
    }
    assert {"numpy", "pandas", "matplotlib", "rich", "jinja2", "ray"} <= absent
    (tmp_path / "sitecustomize.py").write_text(ONLY_THESE.format(absent=absent))
    env = {"PYTHONPATH": os.fspath(tmp_path)}
    room_for(world, 1)
    gateway = serve({name: model(MODEL_MIB) for name in "ab"}, env=env)
    for name in "aba":
        gateway.chat(name)
    assert gateway.events("swap", model="b", to="parked")
    assert b"ckptscope serve" in gateway.ask("/") and b"ckptscope_nodes" in gateway.ask("/metrics")
    assert "running" in world.ckptscope("models", "list", "--url", gateway.url, env=env).stdout
    lacking = world.ckptscope("show", tmp_path / "a.ckpt", status=1, env=env)
    assert "is not installed" in lacking.stderr
