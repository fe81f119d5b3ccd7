"""The guard's own definitions of RM's calls must be those of every driver that has a table."""

import gzip
import json
import re
import subprocess

import pytest

from ckptscope.nvheaders.table import Table
from support.standin import ROOT, compile_c

HEADER = ROOT / "shims" / "guard" / "rm_abi.h"
TABLES = sorted((ROOT / "nvheaders" / "data").glob("*.json.gz"))
# Our struct: NVIDIA's, and our fields with theirs.
LAYOUTS = {
    "rm_free": ("NVOS00_PARAMETERS", "root=hRoot object=hObjectOld status=status"),
    "rm_control": ("NVOS54_PARAMETERS", "cmd=cmd params=params size=paramsSize status=status"),
    "rm_alloc": (
        "NVOS64_PARAMETERS",
        "parent=hObjectParent object=hObjectNew class=hClass params=pAllocParms status=status",
    ),
    "rm_dup": ("NVOS55_PARAMETERS", "parent=hParent object=hObject from_client=hClientSrc"),
    "rm_import": (
        "NV0000_CTRL_OS_UNIX_IMPORT_OBJECTS_FROM_FD_PARAMS",
        "parent=hParent objects=objects count=numObjects",
    ),
    "rm_card": ("nv_ioctl_card_info_t", "valid=valid gpu_id=gpu_id minor=minor_number"),
    "rm_id_info": (
        "NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS",
        "device_instance=deviceInstance subdevice_instance=subDeviceInstance numa_node=numaId",
    ),
    "rm_device": (
        "NV0080_ALLOC_PARAMETERS",
        "device_instance=deviceId client_share=hClientShare va_mode=vaMode",
    ),
    "rm_gid": ("NV2080_CTRL_GPU_GET_GID_INFO_PARAMS", "flags=flags length=length data=data"),
    "rm_fb_info": ("NV2080_CTRL_FB_GET_INFO_PARAMS", "count=fbInfoListSize items=fbInfoList"),
    "rm_fb_info_v2": ("NV2080_CTRL_FB_GET_INFO_V2_PARAMS", "items=fbInfoList"),
    "rm_pids": ("NV2080_CTRL_GPU_GET_PIDS_PARAMS", "id=id count=pidTblCount pids=pidTbl"),
    "rm_pid_item": ("NV2080_CTRL_GPU_PID_INFO", "pid=pid result=result private_bytes=data"),
    "rm_pid_info": ("NV2080_CTRL_GPU_GET_PID_INFO_PARAMS", "items=pidInfoList"),
}


@pytest.mark.parametrize("path", TABLES, ids=lambda path: path.name)
def test_numbers_and_layouts_are_nvidias(path, tmp_path):
    table = Table(json.loads(gzip.decompress(path.read_bytes())))
    entries = (*table.escapes.items(), *table.classes.items(), *table.controls.items())
    numbers = {entry.name: number for number, entry in entries}
    claims = {name: numbers[name] for name in re.findall(r"(NV\w+) =", HEADER.read_text())}
    for ours, (theirs, fields) in LAYOUTS.items():
        if ours == "rm_fb_info_v2" and path.name < "580":
            continue
        struct = table.struct(theirs)
        claims[f"sizeof(struct {ours})"] = struct.size
        for our_field, their_field in (pair.split("=") for pair in fields.split()):
            claims[f"offsetof(struct {ours}, {our_field})"] = struct.field(their_field).offset
    source = tmp_path / "abi.c"
    prints = "".join(f'printf("%ld\\n", (long){claim});' for claim in claims)
    source.write_text(
        f'#include <stddef.h>\n#include <stdio.h>\n#include "{HEADER}"\nint main() {{ {prints} }}'
    )
    printed = subprocess.check_output([compile_c(tmp_path / "abi", source)], text=True).split()
    assert dict(zip(claims, map(int, printed), strict=True)) == claims
