"""Cut a dump's ties to the place where it was made, and see which ties remain."""

import os
import re
import socket
import struct
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ckptscope.snapshots import formats
from ckptscope.snapshots.criu.wire import Image, Message

FILES = "files.img"
# The paths that the streams have in a snapshot. Each replica is given descriptors for them.
LOG, INPUT = "/ckptscope-log", "/ckptscope-input"

# Field numbers and values, from CRIU's images/*.proto.
_REGULAR, _PIPE, _INET, _UNIX, _TTY = 1, 2, 4, 5, 11  # fd_types
_TYPE, _ID, _AS_REGULAR, _AS_INET, _AS_UNIX, _AS_PIPE = 1, 2, 3, 4, 16, 18  # file_entry
_FD_FILE, _FD_TYPE, _FD_NUMBER = 1, 3, 4  # fdinfo_entry
_REG_ID, _REG_FLAGS, _REG_POSITION, _REG_OWNER, _REG_NAME = 1, 2, 3, 5, 6  # reg_file_entry
_REG_SIZE, _REG_MODE = 8, 10
_INET_FAMILY, _INET_TYPE, _INET_STATE, _INET_PORT = 3, 4, 6, 7  # inet_sk_entry
_INET_ADDRESS, _INET_OPTIONS, _INET_V6_ONLY, _OPTION_REUSES_PORT = 11, 14, 15, 17
_UNIX_INODE, _UNIX_NAME, _UNIX_DELETED = 2, 11, 15  # unix_sk_entry
_PIPE_ID, _PIPE_FLAGS = 2, 3  # pipe_entry
_PID, _GROUP, _SESSION, _THREADS = 1, 3, 4, 5  # pstree_entry
_REMAP_FROM = 1  # remap_file_path_entry
_TCP_CLOSE, _TCP_LISTEN = 7, 10

# libcuda listens on an abstract socket that is named after its pid namespace and its pid.
_DRIVERS_SOCKET = re.compile(rb"(?<=^\0cuda-uvmfd-)\d+(?=-\d+)")


class Listener(NamedTuple):
    family: int
    kind: int
    address: str
    port: int
    v6_only: bool
    reuses_port: bool


def _of_type(files: Image, kind: int, field: int) -> Iterator[Message]:
    return (file.inner(field) for file in files.messages if file.number(_TYPE) == kind)


def _path(regular: Message) -> str:
    return os.fsdecode(regular.data(_REG_NAME))


def _appends(regular: Message) -> bool:
    return regular.number(_REG_FLAGS) & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY | os.O_APPEND


def _stream(file_id: int, path: str) -> Message:
    nobody = Message().changed(dict.fromkeys(range(1, 6), 0))
    regular = Message().changed(
        {
            _REG_ID: file_id,
            _REG_FLAGS: os.O_RDWR,
            _REG_POSITION: 0,
            _REG_OWNER: nobody,
            _REG_NAME: path.encode(),
        }
    )
    return Message().changed({_TYPE: _REGULAR, _ID: file_id, _AS_REGULAR: regular})


def lead_own_session(folder: Path) -> None:
    """Make the root of the tree the leader of its session and of its group."""
    tree = Image(folder / "pstree.img")
    root = tree.messages[0]
    outside = {root.number(_GROUP), root.number(_SESSION)}

    def moved(process: Message) -> Message:
        fields = (field for field in (_GROUP, _SESSION) if process.number(field) in outside)
        return process.changed(dict.fromkeys(fields, root.number(_PID)))

    tree.write(map(moved, tree.messages))


def replace_streams(folder: Path, outside_sockets: Collection[int], has_own_tty: bool) -> None:
    """Lead the standard streams that came from outside the tree to `LOG` and `INPUT`."""
    files = Image(folder / FILES)
    by_id = {file.number(_ID): file for file in files.messages}
    pipe_ends = {
        (pipe.number(_PIPE_ID), pipe.number(_PIPE_FLAGS) & os.O_ACCMODE)
        for pipe in _of_type(files, _PIPE, _AS_PIPE)
    }

    def is_outside(file: Message, fd: int) -> bool:
        kind, pipe = file.number(_TYPE), file.inner(_AS_PIPE).number(_PIPE_ID)
        if kind == _PIPE:
            return not {(pipe, os.O_RDONLY), (pipe, os.O_WRONLY)} <= pipe_ends
        if kind == _UNIX:
            return file.inner(_AS_UNIX).number(_UNIX_INODE) in outside_sockets
        if kind == _REGULAR:
            return fd > 0 and _path(file.inner(_AS_REGULAR)) != os.devnull
        return kind == _TTY and not has_own_tty

    tables = [Image(path) for path in folder.glob("fdinfo-*.img")]
    outside = {
        fd.number(_FD_FILE): fd.number(_FD_NUMBER)
        for table in tables
        for fd in sorted(table.messages, key=lambda fd: fd.number(_FD_NUMBER))[:3]
        if fd.number(_FD_NUMBER) < 3
        and is_outside(by_id[fd.number(_FD_FILE)], fd.number(_FD_NUMBER))
    }
    log, source = max(by_id) + 1, max(by_id) + 2

    def redirected(fd: Message) -> Message:
        if (file_id := fd.number(_FD_FILE)) not in outside:
            return fd
        is_input = not fd.number(_FD_NUMBER) or not outside[file_id]
        return fd.changed({_FD_FILE: source if is_input else log, _FD_TYPE: _REGULAR})

    for table in tables:
        table.write(map(redirected, table.messages))
    kept = [file for file_id, file in by_id.items() if file_id not in outside]
    files.write([*kept, _stream(log, LOG), _stream(source, INPUT)])
    _drop_remaps(folder, outside)


def _drop_remaps(folder: Path, file_ids: Collection[int]) -> None:
    """A remap has CRIU look for a deleted file under another name."""
    if (path := folder / "remap-fpath.img").exists():
        remaps = Image(path)
        remaps.write(each for each in remaps.messages if each.number(_REMAP_FROM) not in file_ids)


def provide_files(folder: Path, paths: Collection[str]) -> None:
    """Prepare for each replica to be given a descriptor in place of each of these files."""
    regulars = _of_type(Image(folder / FILES), _REGULAR, _AS_REGULAR)
    _drop_remaps(folder, {each.number(_REG_ID) for each in regulars if _path(each) in paths})


def loosen_logs(folder: Path) -> list[str]:
    """Let the files that are only appended to have any size. Return their paths."""
    files, logs = Image(folder / FILES), set()

    def loosened(file: Message) -> Message:
        regular = file.inner(_AS_REGULAR)
        if not _appends(regular) or not os.path.isfile(_path(regular)):
            return file
        logs.add(_path(regular))
        free = regular.changed({_REG_SIZE: None, _REG_MODE: None, _REG_POSITION: 0})
        return file.changed({_AS_REGULAR: free})

    files.write(map(loosened, files.messages))
    return sorted(logs)


def needed_files(folder: Path) -> set[str]:
    """Return the paths of all that CRIU will open, other than to append to it."""
    remaps = folder / "remap-fpath.img"
    deleted = {m.number(_REMAP_FROM) for m in Image(remaps).messages} if remaps.exists() else set()
    regulars = _of_type(Image(folder / FILES), _REGULAR, _AS_REGULAR)
    return {_path(r) for r in regulars if not _appends(r) and r.number(_REG_ID) not in deleted}


def thread_ids(folder: Path) -> list[int]:
    return [tid for each in Image(folder / "pstree.img").messages for tid in each.numbers(_THREADS)]


def _is_bound(inet: Message) -> bool:
    is_stream = inet.number(_INET_TYPE) == socket.SOCK_STREAM
    is_connection = is_stream and inet.number(_INET_STATE) not in (_TCP_LISTEN, _TCP_CLOSE)
    has_ports = is_stream or inet.number(_INET_TYPE) == socket.SOCK_DGRAM
    return has_ports and inet.number(_INET_PORT) > 0 and not is_connection


def listeners(files: Image) -> Iterator[Listener]:
    for inet in filter(_is_bound, _of_type(files, _INET, _AS_INET)):
        family, words = inet.number(_INET_FAMILY), inet.numbers(_INET_ADDRESS)
        try:
            address = socket.inet_ntop(family, struct.pack(f"<{len(words)}I", *words))
        except (ValueError, OverflowError, struct.error):
            raise formats.damage(files.path, "has a socket with an unknown address") from None
        yield Listener(
            family=family,
            kind=inet.number(_INET_TYPE),
            address=address,
            port=inet.number(_INET_PORT),
            v6_only=bool(inet.number(_INET_V6_ONLY)),
            reuses_port=bool(inet.inner(_INET_OPTIONS).number(_OPTION_REUSES_PORT)),
        )


def socket_names(files: Image) -> set[str]:
    """Return the names of its Unix sockets, but for libcuda's, as /proc/net/unix spells them."""
    named = (each for each in _of_type(files, _UNIX, _AS_UNIX) if not each.number(_UNIX_DELETED))
    raw = (each.data(_UNIX_NAME) for each in named)
    names = (name.decode(errors="replace") for name in raw if not _DRIVERS_SOCKET.search(name))
    return {n.replace("\0", "@") if n[0] == "\0" else n.rstrip("\0") for n in names if n}


def for_replica(
    files: Image, ports: Mapping[int, int], paths: Mapping[str, str], pid_namespace: int
) -> Iterator[Message]:
    """Yield the files with new ports and paths for old, and libcuda's socket with its new name."""
    for file in files.messages:
        inet, unix, regular = map(file.inner, (_AS_INET, _AS_UNIX, _AS_REGULAR))
        name, is_drivers = _DRIVERS_SOCKET.subn(b"%d" % pid_namespace, unix.data(_UNIX_NAME))
        if _is_bound(inet) and (port := ports.get(inet.number(_INET_PORT))):
            yield file.changed({_AS_INET: inet.changed({_INET_PORT: port})})
        elif is_drivers:
            yield file.changed({_AS_UNIX: unix.changed({_UNIX_NAME: name})})
        elif path := paths.get(_path(regular)):
            moved = regular.changed({_REG_NAME: os.fsencode(path), _REG_MODE: None})
            yield file.changed({_AS_REGULAR: moved})
        else:
            yield file
