from support.gateway import MODEL_MIB, model, room_for
from support.snapshots import needs_criu
from support.standin import wait_for


@needs_criu
def test_a_model_with_a_snapshot_need_not_run_and_starts_from_it_anywhere(world, serve, disk):
    room_for(world, 1)
    models = {"a": model(MODEL_MIB, snapshot=True, stop_after=0.5)}
    gateway = serve(models, store=str(disk))
    loaded_as = gateway.ask("/upstream/a/")["env"]["PORT"]
    wait_for(lambda: gateway.row("a")["state"] == "stopped")
    assert "save" in gateway.events("swap")[0]["steps"] and not gateway.events("notice")
    gateway.popen.terminate()
    gateway.popen.wait(30)

    elsewhere = {"XDG_STATE_HOME": str(world.folder / "elsewhere")}  # it shares only the store
    gateway = serve(
        {"a": models["a"] | {"stop_after": 0}, "b": model(MODEL_MIB)},
        store=str(disk),
        env=elsewhere,
    )
    assert gateway.ask("/upstream/a/")["env"]["PORT"] == loaded_as
    assert "snapshot" in gateway.events("swap")[0]["steps"]
    for name in "aba":
        gateway.chat(name)
    assert gateway.settled() == {"a": "running", "b": "parked"}
