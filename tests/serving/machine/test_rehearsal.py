"""A model on several GPUs is swapped only if it has shown that it can be."""

import pytest

from support.gateway import MODEL_MIB, SERVER, model, room_for

CHAT = "/v1/chat/completions"


def serve_pair(world, serve, **settings):
    """Two models that each need both GPUs."""
    room_for(world, 1)
    world.set("gpus", 2)
    other = model(MODEL_MIB, gpus=2, swap="restart")
    return serve({"a": model(MODEL_MIB, gpus=2) | settings, "b": other})


def starts(gateway):
    return gateway.events("swap", model="a", **{"from": "stopped"})


def test_one_that_passes_is_swapped_and_does_without_multicast(world, serve):
    gateway = serve_pair(world, serve, env={"NCCL_MNNVL_ENABLE": "1"})
    env, pid = gateway.ask("/upstream/a/")["env"], gateway.row("a")["pid"]
    assert (env["NCCL_NVLS_ENABLE"], env["NCCL_MNNVL_ENABLE"]) == ("0", "1")
    assert "NCCL_NVLS_ENABLE" not in gateway.ask("/upstream/b/")["env"]
    assert gateway.settled()["a"] == "parked" and gateway.ask(CHAT, {"model": "a"})["id"] == pid
    gateway.ask("/admin/models/a/unload", b"")
    gateway.chat("a")
    assert ["rehearsal" in each["steps"] for each in starts(gateway)] == [True, False]
    assert not gateway.events("notice")


REFUSES_THE_SHIM = ["sh", "-c", '[ "$CKPTSCOPE_DIRECT" != 1 ] && exec "$@"', "sh"]


@pytest.mark.parametrize(
    ("fault", "settings", "words"),
    [
        ("", {"cmd": [*REFUSES_THE_SHIM, *SERVER, str(MODEL_MIB)]}, "did not start with the shim"),
        ("fail-restore", {}, "failed the rehearsal"),
        ("hold-checkpoint", {"start_timeout": 5}, "did not finish within 5 s"),
        ("flip-a-bit", {"swap": "staging"}, "gave another answer"),
    ],
)
def test_one_that_fails_is_restarted_instead(world, serve, fault, settings, words):
    gateway = serve_pair(world, serve, **settings)
    world.faults("alone", fault)
    gateway.chat("a")
    (notice,) = (event["message"] for event in gateway.events("notice"))
    assert words in notice and "`swap: restart`" in notice
    assert not {"CKPTSCOPE_DIRECT", "NCCL_NVLS_ENABLE"} & {*gateway.ask("/upstream/a/")["env"]}
    gateway.chat("b")
    assert gateway.settled()["a"] == "stopped"
    gateway.chat("a")
    assert len(gateway.events("notice")) == 1 and "rehearsal" not in starts(gateway)[1]["steps"]
    gateway.take_over()
    gateway.chat("b")
    assert gateway.events("swap", model="a")[0]["to"] == "stopped"


def test_a_command_that_never_works_is_not_blamed_on_the_shim(world, serve):
    gateway = serve_pair(world, serve, cmd=["sh", "-c", "exit 3", "${PORT}"])
    assert "status 3" in gateway.ask(CHAT, {"model": "a"}, 503)["error"]["message"]
    assert not gateway.events("notice")
