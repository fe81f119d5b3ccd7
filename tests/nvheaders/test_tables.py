import gzip
import json
import subprocess
import sys

import pytest

from ckptscope.cli._main import main
from ckptscope.decoders import names
from ckptscope.errors import Error
from ckptscope.nvheaders import diff, known, tables

VERSIONS = ["550.163.01", "570.211.01", "580.142", "590.48.01", "595.45.04"]


@pytest.mark.parametrize(
    ("driver", "version"),
    [
        ("580.142", "580.142"),
        ("580.178.04", "580.142"),
        ("590.999", "590.48.01"),
        ("575.64.03", "570.211.01"),
        ("470.1", "550.163.01"),
        ("610.43.03", "595.45.04"),
        ("nonsense", "580.142"),
        (None, "580.142"),
    ],
)
def test_the_nearest_table_is_chosen_and_announced(driver, version):
    table = tables.select(driver)
    assert table.version == version
    assert (tables.notice(driver, table) is None) == (driver == version)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"junk", "is damaged"), (gzip.compress(b'{"format": 2}', mtime=0), "has format 2")],
)
def test_a_bad_user_table_is_named(user_folder, content, message):
    user_folder.mkdir(parents=True)
    (user_folder / "580.178.04.json.gz").write_bytes(content)
    with pytest.raises(Error, match=f"580.178.04.json.gz {message}"):
        tables.select("580.178.04")


def test_choosing_a_table_needs_only_the_standard_library():
    code = (
        "import sys; from ckptscope.nvheaders.tables import select; select(None).pointers(); "
        "print({'numpy', 'clang', 'pandas'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("version", VERSIONS)
def test_what_the_decoders_take_for_granted(version):
    table = tables.load(version)
    escapes = [table.escapes[n].name for n in (names.CONTROL, names.ALLOC, names.XFER, 0x27, 0x4E)]
    expected = ["RM_CONTROL", "RM_ALLOC", "IOCTL_XFER_CMD", "RM_ALLOC_MEMORY", "RM_MAP_MEMORY"]
    assert escapes == [f"NV_ESC_{name}" for name in expected]
    assert table.struct("NVOS54_PARAMETERS").field("cmd").offset == 4 * names.CONTROL_WORD
    for allocation in ("NVOS21_PARAMETERS", "NVOS64_PARAMETERS"):
        assert table.struct(allocation).field("hClass").offset == 4 * names.CLASS_WORD
    arms = {field.name for field in table.struct("NVOS32_PARAMETERS.data").fields}
    assert {function.type for function in table.heap_functions.values()} <= arms
    for struct, fields in known.FLAG_FIELDS.items():
        for field, family in fields.items():
            assert table.struct(struct).field(field) and table.flags[family]


# Sizes and the offsets of the last field, as gVisor's pkg/abi/nvgpu lays them out.
@pytest.mark.parametrize(
    ("version", "name", "size", "last"),
    [
        ("580.142", "NVOS00_PARAMETERS", 16, 12),
        ("580.142", "NVOS02_PARAMETERS", 48, 40),
        ("580.142", "NVOS21_PARAMETERS", 32, 28),
        ("580.142", "NVOS32_PARAMETERS", 184, 40),
        ("580.142", "NVOS33_PARAMETERS", 48, 44),
        ("580.142", "NVOS34_PARAMETERS", 32, 28),
        ("580.142", "NVOS54_PARAMETERS", 32, 28),
        ("580.142", "NVOS55_PARAMETERS", 28, 24),
        ("580.142", "NVOS56_PARAMETERS", 40, 32),
        ("580.142", "NVOS64_PARAMETERS", 48, 40),
        ("580.142", "nv_ioctl_nvos02_parameters_with_fd", 56, 48),
        ("580.142", "nv_ioctl_nvos33_parameters_with_fd", 56, 48),
        ("580.142", "nv_ioctl_rm_api_version_t", 72, 8),
        ("580.142", "UVM_REGISTER_GPU_PARAMS", 40, 36),
        ("580.142", "UVM_REGISTER_CHANNEL_PARAMS", 56, 48),
        ("580.142", "UVM_UNREGISTER_CHANNEL_PARAMS", 28, 24),
        ("590.48.01", "UVM_UNREGISTER_CHANNEL_PARAMS", 12, 8),
        ("580.142", "UVM_FREE_PARAMS", 24, 16),
        ("590.48.01", "UVM_FREE_PARAMS", 16, 8),
        ("550.163.01", "UVM_SET_PREFERRED_LOCATION_PARAMS", 40, 36),
    ],
)
def test_layouts_agree_with_gvisor(version, name, size, last):
    layout = tables.load(version).struct(name)
    assert (layout.size, layout.fields[-1].offset) == (size, last)


@pytest.mark.parametrize(
    ("a", "b", "change"),
    [
        (0, 1, ("struct", "NV_CHANNEL_ALLOC_PARAMS", "resized", 360, 368)),
        (1, 2, ("struct", "NVOS46_PARAMETERS", "resized", 56, 64)),
        (1, 2, ("struct", "NV_VASPACE_ALLOCATION_PARAMETERS", "resized", 48, 56)),
        (2, 3, ("struct", "UVM_FREE_PARAMS", "resized", 24, 16)),
        (2, 3, ("field", "UVM_FREE_PARAMS.length", "removed", 8, None)),
        (2, 3, ("struct", "UVM_UNREGISTER_CHANNEL_PARAMS", "resized", 28, 12)),
        (2, 3, ("field", "NV00FD_ALLOCATION_PARAMETERS.numGpus", "moved", 64, 68)),
        (1, 2, ("uvm", "UVM_DISCARD", "added", None, 80)),
    ],
)
def test_diff_finds_the_known_changes(a, b, change):
    assert change in diff.changes(tables.load(VERSIONS[a]), tables.load(VERSIONS[b]))


def test_the_commands_print_json(capsys):
    def run(*arguments):
        assert main(["abi", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert [row["version"] for row in run("list")] == VERSIONS
    assert run("diff", "580.142", "580.142") == []
    assert run("show", "590.48.01", "UVM_FREE") == {
        "name": "UVM_FREE_PARAMS",
        "size": 16,
        "fields": [
            {"name": "base", "offset": 0, "size": 8},
            {"name": "rmStatus", "offset": 8, "size": 4},
        ],
    }


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("show 580.142 NVOS54_PARAMETERS", 0, "paramsSize"),
        ("diff 580.142 590.48.01", 0, "UVM_FREE_PARAMS  24 -> 16"),
        ("list", 0, "595.45.04"),
        ("show 580.142 nvos54_parameters", 1, "Did you mean NVOS54_PARAMETERS"),
        ("show 580.142 UVM_DEINITIALIZE", 1, "takes no parameters"),
        ("show 581 NVOS54_PARAMETERS", 1, "Choose one of 550.163.01"),
        ("diff old new", 2, "not a driver version"),
    ],
)
def test_the_commands_print_text(capsys, arguments, status, message):
    assert main(["abi", *arguments.split()]) == status
    assert message in capsys.readouterr()[bool(status)]
