"""Sockets that CRIU cannot dump, or only with a flag."""

import os
import socket
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ckptscope.checkpoint.doctor.criu.obstacle import Descriptor, Obstacle, Rule, Task
from ckptscope.checkpoint.host import procfs

CONNECTED = Rule(
    "has a connected TCP socket: {}.",
    "`ckptscope snapshot save` keeps the connections inside the tree, and closes the others. With "
    "CRIU alone, pass --tcp-established to the dump and the restore, which then needs the same "
    "addresses, or --tcp-close to drop all connections.",
    ("--tcp-established",),
)
IN_FLIGHT = Rule(
    "has connections waiting to be accepted: {}.",
    "Stop sending it requests, or pass --skip-in-flight.",
    ("--skip-in-flight",),
)
MULTIPATH = Rule(
    "has a Multipath TCP socket, which CRIU cannot dump: {}.",
    "Start a Go program with GODEBUG=multipathtcp=0.",
)
OTHER_FAMILY = Rule("has a kind of socket that CRIU cannot dump: {}.", "Close it before a dump.")
UNREAD_NETLINK = Rule("has unread netlink messages: {}.", "Read or close the socket first.")
OUTSIDE_STREAM = Rule(
    "has a Unix socket that is connected to a process outside the tree: {}.",
    "Close it, or name it to the dump with --external unix[INODE] and to the restore with "
    "--inherit-fd. If it is the output of a systemd service, redirect that to a file.",
)
OUTSIDE_DATAGRAMS = Rule(
    "has a Unix datagram socket that is connected to a process outside the tree: {}.",
    "Pass --ext-unix-sk to the dump and the restore.",
    ("--ext-unix-sk",),
)
UNSEEN_PEER = Rule(
    "has a connected Unix socket whose peer cannot be seen from here: {}.",
    "CRIU stops if the peer is outside the tree. Ask again in the process's network namespace.",
)

# By the names that the kernel gives to protocols, without the "v6".
_ALWAYS_DUMPED = ("UDP", "UDP-Lite", "UDPLITE", "RAW", "PING", "PACKET")
_CLOSED, _LISTENING, _UNIX_CONNECTED = "07", "0A", "03"
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_SHOW_NAME, _SHOW_PEER, _NAME, _PEER = 1, 4, 0, 2
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")
_UNIX_QUERY = struct.Struct("=BxxxIIIII")
_UNIX_ANSWER_SIZE = 16


class _Unix(NamedTuple):
    peer: int  # its inode, or 0
    has_name: bool


def _ask_kernel(inode: int) -> _Unix | None:
    """/proc does not tell a Unix socket's peer. This does, within our own network namespace."""
    query = _UNIX_QUERY.pack(socket.AF_UNIX, _ANY, inode, _SHOW_NAME | _SHOW_PEER, _ANY, _ANY)
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.settimeout(1)
            kernel.send(header + query)
            answer = kernel.recv(4096)
    except OSError:
        return None
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    attributes, at = {}, _HEADER.size + _UNIX_ANSWER_SIZE
    while at + 4 <= len(answer):
        length, kind = struct.unpack_from("=HH", answer, at)
        attributes[kind] = answer[at + 4 : at + length]
        at += max(4, length + 3 & ~3)
    return _Unix(struct.unpack("=I", attributes.get(_PEER, bytes(4)))[0], _NAME in attributes)


def _table(pid: int, names: Collection[str], inode_column: int) -> dict[int, list[str]]:
    lines = (line for name in names for line in procfs.read(f"/proc/{pid}/net/{name}").split("\n"))
    rows = (row for line in lines if len(row := line.split()) > inode_column)
    return {int(row[inode_column]): row for row in rows if row[inode_column].isdecimal()}


def _tcp(fd: Descriptor, row: list[str]) -> Iterator[Obstacle]:
    ours, theirs, waiting = (int(row[column].partition(":")[2], 16) for column in (1, 2, 4))
    if row[3] == _LISTENING:
        if waiting:
            yield Obstacle(IN_FLIGHT, f"{fd.number} (port {ours})")
    elif row[3] != _CLOSED:
        yield Obstacle(CONNECTED, f"{fd.number} (port {ours} to port {theirs})")


def _unix(fd: Descriptor, row: list[str], inside: Collection[int]) -> Iterator[Obstacle]:
    if not (found := _ask_kernel(fd.status.st_ino)):
        if row[5] == _UNIX_CONNECTED:
            yield Obstacle(UNSEEN_PEER, str(fd))
    elif found.peer and found.peer not in inside:
        peer = _ask_kernel(found.peer)
        can_reconnect = int(row[4], 16) == socket.SOCK_DGRAM and peer and peer.has_name
        yield Obstacle(OUTSIDE_DATAGRAMS if can_reconnect else OUTSIDE_STREAM, str(fd))


def _protocol(pid: int, fd: Descriptor) -> str:
    try:
        name = os.getxattr(f"/proc/{pid}/fd/{fd.number}", "system.sockprotoname")
    except OSError:
        return ""
    return name.rstrip(b"\0").decode(errors="replace").removesuffix("v6")


def obstacles(task: Task, inside: Collection[int]) -> Iterator[Obstacle]:
    """`inside` has the inodes of all the sockets in the tree."""
    if not (held := [fd for fd in task.descriptors if fd.link.startswith("socket:")]):
        return
    tcp, unix = _table(task.pid, ("tcp", "tcp6"), 9), _table(task.pid, ("unix",), 6)
    netlink = _table(task.pid, ("netlink",), 9)
    for fd in held:
        inode, protocol = fd.status.st_ino, _protocol(task.pid, fd)
        if protocol == "MPTCP":
            yield Obstacle(MULTIPATH, str(fd))
        elif inode in tcp:
            yield from _tcp(fd, tcp[inode])
        elif inode in unix:
            yield from _unix(fd, unix[inode], inside)
        elif inode in netlink and netlink[inode][4] != "0":
            yield Obstacle(UNREAD_NETLINK, str(fd))
        elif protocol and not protocol.startswith(("TCP", "UNIX", "NETLINK", *_ALWAYS_DUMPED)):
            yield Obstacle(OTHER_FAMILY, f"{fd.number} ({protocol})")
