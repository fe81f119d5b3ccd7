"""Cut a dump's ties to the place where it was made, and see which ties remain."""

import os
import re
import socket
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ckptscope.snapshots.criu import connections
from ckptscope.snapshots.criu import fields as f
from ckptscope.snapshots.criu.wire import CriuImage, Message

# The paths that the streams have in a snapshot. Each replica is given descriptors for them.
LOG, INPUT = "/ckptscope-log", "/ckptscope-input"

# libcuda listens on an abstract socket that is named after its pid namespace and its pid.
_DRIVERS_SOCKET = re.compile(rb"(?<=^\0cuda-uvmfd-)\d+(?=-\d+)")


class Listener(NamedTuple):
    family: int
    kind: int
    address: str
    port: int
    v6_only: bool
    reuses_port: bool


def _of_type(files: CriuImage, kind: int, field: int) -> Iterator[Message]:
    return (file.inner(field) for file in files.messages if file.number(f.TYPE) == kind)


def _path(regular: Message) -> str:
    return os.fsdecode(regular.data(f.REG_NAME))


def _appends(regular: Message) -> bool:
    return regular.number(f.REG_FLAGS) & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY | os.O_APPEND


def _stream(file_id: int, path: str) -> Message:
    nobody = Message().changed(dict.fromkeys(range(1, 6), 0))
    regular = Message().changed(
        {
            f.REG_ID: file_id,
            f.REG_FLAGS: os.O_RDWR,
            f.REG_POSITION: 0,
            f.REG_OWNER: nobody,
            f.REG_NAME: path.encode(),
        }
    )
    return Message().changed({f.TYPE: f.REGULAR, f.ID: file_id, f.AS_REGULAR: regular})


def lead_own_session(folder: Path) -> None:
    """Make the root of the tree the leader of its session and of its group."""
    tree = CriuImage(folder / "pstree.img")
    root = tree.messages[0]
    outside = {root.number(f.GROUP), root.number(f.SESSION)}

    def moved(process: Message) -> Message:
        fields = (field for field in (f.GROUP, f.SESSION) if process.number(field) in outside)
        return process.changed(dict.fromkeys(fields, root.number(f.PID)))

    tree.write(map(moved, tree.messages))


def replace_streams(folder: Path, outside_sockets: Collection[int], has_own_tty: bool) -> None:
    """Lead the standard streams that came from outside the tree to `LOG` and `INPUT`."""
    files = CriuImage(folder / f.FILES)
    by_id = {file.number(f.ID): file for file in files.messages}
    pipe_ends = {
        (pipe.number(f.PIPE_ID), pipe.number(f.PIPE_FLAGS) & os.O_ACCMODE)
        for pipe in _of_type(files, f.PIPE, f.AS_PIPE)
    }

    def is_outside(file: Message, fd: int) -> bool:
        kind, pipe = file.number(f.TYPE), file.inner(f.AS_PIPE).number(f.PIPE_ID)
        if kind == f.PIPE:
            return not {(pipe, os.O_RDONLY), (pipe, os.O_WRONLY)} <= pipe_ends
        if kind == f.UNIX:
            return file.inner(f.AS_UNIX).number(f.UNIX_INODE) in outside_sockets
        if kind == f.REGULAR:
            return fd > 0 and _path(file.inner(f.AS_REGULAR)) != os.devnull
        return kind == f.TTY and not has_own_tty

    tables = [CriuImage(path) for path in folder.glob("fdinfo-*.img")]
    outside = {
        fd.number(f.FD_FILE): fd.number(f.FD_NUMBER)
        for table in tables
        for fd in sorted(table.messages, key=lambda fd: fd.number(f.FD_NUMBER))[:3]
        if fd.number(f.FD_NUMBER) < 3
        and is_outside(by_id[fd.number(f.FD_FILE)], fd.number(f.FD_NUMBER))
    }
    log, source = max(by_id) + 1, max(by_id) + 2

    def redirected(fd: Message) -> Message:
        if (file_id := fd.number(f.FD_FILE)) not in outside:
            return fd
        is_input = not fd.number(f.FD_NUMBER) or not outside[file_id]
        return fd.changed({f.FD_FILE: source if is_input else log, f.FD_TYPE: f.REGULAR})

    for table in tables:
        table.write(map(redirected, table.messages))
    kept = [file for file_id, file in by_id.items() if file_id not in outside]
    files.write([*kept, _stream(log, LOG), _stream(source, INPUT)])
    _drop_remaps(folder, outside)


def _drop_remaps(folder: Path, file_ids: Collection[int]) -> None:
    """A remap has CRIU look for a deleted file under another name."""
    if (path := folder / "remap-fpath.img").exists():
        remaps = CriuImage(path)
        remaps.write(each for each in remaps.messages if each.number(f.REMAP_FROM) not in file_ids)


def provide_files(folder: Path, paths: Collection[str]) -> None:
    """Prepare for each replica to be given a descriptor in place of each of these files."""
    regulars = _of_type(CriuImage(folder / f.FILES), f.REGULAR, f.AS_REGULAR)
    _drop_remaps(folder, {each.number(f.REG_ID) for each in regulars if _path(each) in paths})


def rename_files(folder: Path, names: Mapping[str, str]) -> None:
    """Have CRIU open files that have lost their first name by the one that they have now."""
    provide_files(folder, names)
    files = CriuImage(folder / f.FILES)

    def renamed(file: Message) -> Message:
        regular = file.inner(f.AS_REGULAR)
        if not (name := names.get(_path(regular))):
            return file
        return file.changed({f.AS_REGULAR: regular.changed({f.REG_NAME: os.fsencode(name)})})

    files.write(map(renamed, files.messages))


def loosen_logs(folder: Path) -> list[str]:
    """Let the files that are only appended to have any size. Return their paths."""
    files, logs = CriuImage(folder / f.FILES), set()

    def loosened(file: Message) -> Message:
        regular = file.inner(f.AS_REGULAR)
        if not _appends(regular) or not os.path.isfile(_path(regular)):
            return file
        logs.add(_path(regular))
        free = regular.changed({f.REG_SIZE: None, f.REG_MODE: None, f.REG_POSITION: 0})
        return file.changed({f.AS_REGULAR: free})

    files.write(map(loosened, files.messages))
    return sorted(logs)


def needed_files(folder: Path) -> set[str]:
    """Return the paths of all that CRIU will open, other than to append to it."""
    remaps = folder / "remap-fpath.img"
    deleted = (
        {m.number(f.REMAP_FROM) for m in CriuImage(remaps).messages} if remaps.exists() else set()
    )
    regulars = _of_type(CriuImage(folder / f.FILES), f.REGULAR, f.AS_REGULAR)
    return {_path(r) for r in regulars if not _appends(r) and r.number(f.REG_ID) not in deleted}


def thread_ids(folder: Path) -> list[int]:
    return [
        tid for each in CriuImage(folder / "pstree.img").messages for tid in each.numbers(f.THREADS)
    ]


def _is_bound(inet: Message) -> bool:
    is_stream = inet.number(f.INET_TYPE) == socket.SOCK_STREAM
    is_connection = is_stream and inet.number(f.INET_STATE) not in (f.TCP_LISTEN, f.TCP_CLOSE)
    has_ports = is_stream or inet.number(f.INET_TYPE) == socket.SOCK_DGRAM
    return has_ports and inet.number(f.INET_PORT) > 0 and not is_connection


def listeners(files: CriuImage) -> Iterator[Listener]:
    for inet in filter(_is_bound, _of_type(files, f.INET, f.AS_INET)):
        yield Listener(
            family=inet.number(f.INET_FAMILY),
            kind=inet.number(f.INET_TYPE),
            address=connections.address_of(inet, f.INET_ADDRESS, files.path),
            port=inet.number(f.INET_PORT),
            v6_only=bool(inet.number(f.INET_V6_ONLY)),
            reuses_port=bool(inet.inner(f.INET_OPTIONS).number(f.OPTION_REUSES_PORT)),
        )


def _socket_name(unix: Message) -> bytes:
    """A path ends at a NUL. An abstract name begins with one, and may have more."""
    name = b"" if unix.number(f.UNIX_DELETED) else unix.data(f.UNIX_NAME)
    return name if name.startswith(b"\0") else name.partition(b"\0")[0]


class NamedSocket(NamedTuple):
    kind: int
    path: str  # absolute, or empty if its name is abstract


def socket_names(files: CriuImage) -> dict[bytes, NamedSocket]:
    """Return its Unix sockets, but for libcuda's, by the names that they were bound to."""
    found = {}
    for unix in _of_type(files, f.UNIX, f.AS_UNIX):
        if (name := _socket_name(unix)) and not _DRIVERS_SOCKET.search(name):
            path = os.path.join(b"/", unix.data(f.UNIX_FOLDER), name) if name[0] else b""
            if name not in found or unix.data(f.UNIX_FOLDER):
                found[name] = NamedSocket(unix.number(f.UNIX_TYPE), os.fsdecode(path))
    return found


class Changes(NamedTuple):
    """What a replica has in place of what its snapshot has."""

    ports: Mapping[int, int]
    ends: Mapping[int, tuple[int, int]]  # a connected socket's port and its peer's, by file id
    names: Mapping[bytes, bytes]  # of Unix sockets
    paths: Mapping[str, str]


def for_replica(files: CriuImage, changes: Changes, pid_namespace: int) -> Iterator[Message]:
    """Yield the files with those changes, and libcuda's socket with its new name."""
    for file in files.messages:
        if file.number(f.TYPE) == f.REGULAR and not changes.paths:  # as most are
            yield file
            continue
        inet, unix, regular = map(file.inner, (f.AS_INET, f.AS_UNIX, f.AS_REGULAR))
        name, is_drivers = _DRIVERS_SOCKET.subn(b"%d" % pid_namespace, unix.data(f.UNIX_NAME))
        if _is_bound(inet) and (port := changes.ports.get(inet.number(f.INET_PORT))):
            yield file.changed({f.AS_INET: inet.changed({f.INET_PORT: port})})
        elif pair := changes.ends.get(file.number(f.ID)):
            moved = inet.changed({f.INET_PORT: pair[0], f.INET_PEER_PORT: pair[1]})
            yield file.changed({f.AS_INET: moved})
        elif is_drivers:
            yield file.changed({f.AS_UNIX: unix.changed({f.UNIX_NAME: name})})
        elif new_name := changes.names.get(_socket_name(unix)):
            moved = unix.changed({f.UNIX_NAME: new_name + b"\0", f.UNIX_FOLDER: None})
            yield file.changed({f.AS_UNIX: moved})
        elif path := changes.paths.get(_path(regular)):
            moved = regular.changed({f.REG_NAME: os.fsencode(path), f.REG_MODE: None})
            yield file.changed({f.AS_REGULAR: moved})
        else:
            yield file
