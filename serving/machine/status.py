"""One machine, its GPUs and its models, described as JSON."""

from collections import defaultdict
from typing import Any

from ckptscope.serving.machine.mover import Mover
from ckptscope.serving.scheduling.instance import Instance
from ckptscope.serving.scheduling.pool import Pool
from ckptscope.serving.scheduling.state import Tier


def describe(name: str, mover: Mover) -> dict[str, Any]:
    """Return the machine's status. A model that has never been wanted here is left out."""
    scheduler, memory = mover.scheduler, mover.scheduler.memory
    live: dict[str, list[Instance]] = defaultdict(list)
    for instance in scheduler.census.live:
        live[instance.name].append(instance)
    pools = {model: replicas[0].pool for model, replicas in live.items()}
    for model, pool in scheduler.pools.items():
        if model in live or pool.queue or model in mover.failures or pool.error:
            pools[model] = pool
    cards = zip(mover.site.gpus, memory.totals, memory.capacity, strict=True)
    return {
        "name": name,
        "gpus": [
            {"name": gpu.name, "uuid": gpu.uuid, "total_bytes": total, "usable_bytes": usable}
            for gpu, total, usable in cards
        ],
        "host_ram_bytes": scheduler.limits.host_ram,
        "models": {model: _model(mover, pool, live[model]) for model, pool in pools.items()},
    }


def _model(mover: Mover, pool: Pool, live: list[Instance]) -> dict[str, Any]:
    """The warmest replica speaks for the model, but for what can be added up."""
    live.sort(key=lambda each: (-each.tier, bool(each.retiring), not each.move, each.number))
    replicas = [_replica(mover, each) for each in live]
    row = dict(replicas[0]) if replicas else _replica(mover, Instance(pool, pool.model, 0))
    row["moving_to"] = row["moving_to"] or next(
        filter(None, (r["moving_to"] for r in replicas)), None
    )
    failure, instances = mover.failures.get(pool.model.name), pool.instances.values()
    paused_s = min((each.not_before for each in instances), default=0) - mover.loop.time()
    return row | {
        **{key: sum(each[key] for each in replicas) for key in ("host_bytes", "in_flight")},
        "waiting": len(pool.queue),
        "replicas": replicas,
        "error": pool.error,
        "failures": max((each.failures for each in instances if each.error), default=0),
        "retry_in_s": round(paused_s, 1) if pool.error and paused_s > 0 else None,
        "last_error": failure.message if failure else None,
        "last_error_time": failure.time if failure else None,
        "log_tail": "\n".join(failure.last_lines) if failure else None,
    }


def _replica(mover: Mover, instance: Instance) -> dict[str, Any]:
    server = mover.servers.get(instance)
    record = server.record if server else None
    reserved = instance.gpu_bytes(max(instance.tier, instance.heading))
    used = instance.gpu_bytes(instance.tier)
    if instance.tier == Tier.RUNNING and instance.measured is not None:
        used = instance.measured
    return {
        "replica": instance.number,
        "state": instance.tier.word,
        "moving_to": instance.heading.word if instance.heading != instance.tier else None,
        "draining": instance.draining or bool(instance.retiring and instance.in_flight),
        "retiring": bool(instance.retiring),
        "copying": bool(instance.move and instance.move.keep_copy),
        "gpus": list(instance.gpus),
        "gpu_bytes": used if instance.gpus else 0,
        "reserved_bytes": reserved if instance.gpus else 0,
        "host_bytes": instance.host,
        "in_flight": instance.in_flight,
        "pid": record.pid if record else None,
        "port": record.port if record else None,
    }
