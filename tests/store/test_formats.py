"""The store's files: a frozen version-1 store, damage of every kind, and fuzz."""

import json
import random
import shutil
import socket
import sys
import tarfile

import pytest

import ckptscope
from ckptscope import Store, UsageError
from ckptscope.checkpoint.shim import store
from ckptscope.snapshots.criu import images
from ckptscope.snapshots.criu.wire import CriuImage, Message
from ckptscope.store import formats, record
from support.direct import Program
from support.snapshots import HARMS, chunk_names, files_in, harmed, reseal
from support.standin import DATA

# What the frozen store's process held: one chunk that is packed, one that is not, and zeros.
FILL = (
    "write(address := allocate(6, 'zeros'), data := b''.join(bytes([n * 37 % 256, 60 + n % 3]) "
    "for n in range(256)) * 4096 + bytes(range(256)) * 8192 + bytes(CHUNK)) "
    "or blocks.update({address: data})"
)


@pytest.fixture
def frozen(tmp_path):
    with tarfile.open(DATA / "store-1.tar.xz") as archive:
        for member in archive:
            path = tmp_path / member.name
            if member.isdir():
                path.mkdir(0o700)
            else:
                path.write_bytes(archive.extractfile(member).read())
    return tmp_path / "store"


def test_version_1_is_read_as_it_was_written(frozen):
    (snapshot,), (pin,) = Store(frozen).snapshots(), Store(frozen).pins()
    assert snapshot._replace(stored_bytes=0, chunk_bytes=0, mismatch=None) == (
        *("tiny", 1_800_000_000, ("server", "8001"), (8001,), "580.142"),
        *(("GPU-00112233-4455-6677-8899-aabbccddeeff",), 10 << 20, 0, 0, True, None, (), None),
    )
    assert snapshot.chunk_bytes == sum(path.stat().st_size for path in files_in(frozen / "chunks"))
    assert (pin.state, pin.host, pin.pid) == ("elsewhere", "node-1", 4121)
    assert Store(frozen).verify() == [] and Store(frozen).remove(exited=True) == 0
    found = [*images.listeners(CriuImage(frozen / "snapshots/tiny/files.img"))]
    assert found == [(socket.AF_INET, socket.SOCK_STREAM, "127.0.0.1", 8001, False, False)]


def test_todays_shim_names_and_unpacks_chunks_as_version_1_did(world, frozen):
    program, before = Program(world, store=frozen), chunk_names(frozen)
    program(FILL)
    program.do("lock", "park")
    assert store.status(program.pid).written_bytes == 0 and chunk_names(frozen) == before
    assert sorted(name.partition(".")[2] for name in before) == ["packed", "raw"]
    program.do("unlock")
    assert program.intact()


def test_a_snapshot_keeps_its_chunks_until_it_and_every_pin_is_gone(frozen):
    assert Store(frozen).remove("tiny") > 0 and len(chunk_names(frozen)) == 2
    assert Store(frozen).remove(Store(frozen).pins()[0].name) > 2 << 20
    assert [path.name for path in files_in(frozen)] == ["key", "lock"]


@pytest.mark.parametrize("how", HARMS)
def test_damage_to_any_file_is_named_and_makes_no_sweep_take_a_chunk(frozen, how):
    chunks, pin = chunk_names(frozen), next((frozen / "images").iterdir())
    spare = pin.rename(frozen / "spare")
    for path in [*files_in(frozen), pin]:
        if path == pin and how != "missing":  # then the pin alone needs the chunks
            spare.rename(pin)
            shutil.rmtree(frozen / "snapshots")
        elif path.name in ("lock", "spare", pin.name):
            continue
        size = path.stat().st_size
        for at in {0, size // 2, size - 20, size - 6, size - 1}:
            with harmed(path, how, at):
                assert any(path.name in problem.message for problem in Store(frozen).verify())
                try:
                    Store(frozen).remove()
                except ckptscope.Refused as error:
                    assert "none was freed" in str(error)
            assert chunk_names(frozen) == chunks
    assert Store(frozen).verify() == []


def test_a_thread_that_outlives_the_main_one_can_verify(world, frozen):
    code = f"""
import threading, ckptscope
store = ckptscope.Store({str(frozen)!r})
threading.Thread(target=lambda: threading.main_thread().join() or print(store.verify())).start()
"""
    assert world.run([sys.executable, "-c", code]).stdout == "[]\n"


def test_an_empty_name_does_not_make_the_working_folder_a_store():
    with pytest.raises(UsageError, match="not the name of a folder"):
        Store("")


def test_a_chunk_under_anothers_name_is_damage(frozen):
    packed, raw = sorted(files_in(frozen / "chunks"), key=lambda path: path.suffix)
    shutil.copy(packed, raw)
    assert "holds another chunk" in Store(frozen).verify("tiny")[0].message


def test_a_newer_format_is_told_from_damage(frozen, monkeypatch):
    path = frozen / "snapshots/tiny/record"
    body = bytes(formats.read_sealed(path, formats.RECORD_MAGIC))
    with monkeypatch.context() as patch:
        patch.setattr(formats, "VERSION", 2)
        path.write_bytes(formats.sealed(formats.RECORD_MAGIC, body))
    assert "Use a newer ckptscope" in Store(frozen).snapshots()[0].error
    with pytest.raises(ckptscope.Refused, match="none was freed"):
        Store(frozen).remove()


def mutated_bytes(rng, data):
    data = bytearray(data[: rng.randrange(len(data))] if rng.random() < 0.2 else data)
    for _ in range(rng.randrange(4) if data else 0):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])
    return bytes(data)


def mutated_json(rng, value):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
        value[key] = mutated_json(rng, value[key])
        return value
    return rng.choice([None, True, -1, 1 << 70, 0.5, "", "../key", "a\0", "\ud800", [], [[]], {}])


def test_fuzzed_files_with_right_checksums_give_errors_and_nothing_worse(frozen):
    rng, tiny, errors = random.Random(1), frozen / "snapshots/tiny", 0
    changes = [
        (tiny / "record", formats.RECORD_MAGIC, lambda data: mutated_bytes(rng, data)),
        (
            tiny / "record",
            formats.RECORD_MAGIC,
            lambda data: json.dumps(mutated_json(rng, json.loads(data))).encode(),
        ),
        (tiny / "manifest-4121", formats.MANIFEST_MAGIC, lambda data: mutated_bytes(rng, data)),
        (*files_in(frozen / "images"), formats.MANIFEST_MAGIC, lambda d: mutated_bytes(rng, d)),
    ]
    for path, magic, change in changes * 80:
        original = path.read_bytes()
        reseal(path, magic, change)
        errors += bool(Store(frozen).verify())
        assert len(Store(frozen).snapshots()) == len(Store(frozen).pins()) == 1
        path.write_bytes(original)
    assert 100 < errors < 320


def test_fuzzed_images_of_criu_are_read_and_written_back_alike_or_refused(frozen):
    rng, path = random.Random(2), frozen / "snapshots/tiny/files.img"
    original, read = path.read_bytes(), 0
    CriuImage(path).write(CriuImage(path).messages)
    assert path.read_bytes() == original
    for _ in range(500):
        path.write_bytes(mutated_bytes(rng, original))
        try:
            for message in CriuImage(path).messages:
                assert bytes(Message(bytes(message))) == bytes(message)
            read += 1 + len([*images.listeners(CriuImage(path))])
        except ckptscope.Refused as error:
            assert error.code == "damaged"
    assert read > 100


def calls_to_keep_up(folder, count):
    """Return how many functions this thread calls to list, verify and remove so many chunks."""
    chunks = [formats.Chunk(n.to_bytes(32), 1, 3) for n in range(count)]
    for chunk in chunks:
        body = bytes(formats.BLOCK) + formats.ENTRY.pack(*chunk)
        (folder / "chunks" / chunk.name).write_bytes(formats.sealed(formats.CHUNK_MAGIC, body))
    entries = b"".join(formats.ENTRY.pack(*chunk) for chunk in chunks)
    body = bytes(formats.MANIFEST.size) + entries
    (folder / "images" / "many").write_bytes(formats.sealed(formats.MANIFEST_MAGIC, body))
    calls = []
    sys.setprofile(lambda frame, *_: "/store" in frame.f_code.co_filename and calls.append(0))
    try:
        assert len(Store(folder).pins()) == 2 and Store(folder).verify() == []
        assert Store(folder).remove() == 0 and Store(folder).remove("many") > count * formats.BLOCK
    finally:
        sys.setprofile(None)
    return len(calls)


def test_ten_times_the_chunks_take_at_most_ten_times_the_calls(frozen):
    few, many = (calls_to_keep_up(frozen, count) for count in (100, 1000))
    assert 5 * few < many <= 10 * few


def test_the_record_survives_its_own_encoding(frozen):
    tiny = frozen / "snapshots/tiny"
    found = record.read(tiny)._replace(command=["\udcff", "é\n"])
    (tiny / "record").write_bytes(record.encode(found))
    assert record.read(tiny) == found
