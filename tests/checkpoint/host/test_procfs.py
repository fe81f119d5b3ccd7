import mmap
import os

from ckptscope.checkpoint.host import procfs


def test_a_mapped_file_is_found_again_without_the_maps_until_it_has_gone(tmp_path, monkeypatch):
    (path := tmp_path / "a rare name.so").write_bytes(b"x")
    assert procfs.mapped_file(os.getpid(), "rare name") is None
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 1):
        assert procfs.mapped_file(os.getpid(), "rare name") == str(path)
        with monkeypatch.context() as patch:
            patch.delattr(procfs, "read")
            assert procfs.mapped_file(os.getpid(), "rare name") == str(path)
    assert procfs.mapped_file(os.getpid(), "rare name") is None
