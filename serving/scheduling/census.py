"""Which instances hold what, kept up to date so that a round need not look at all of them."""

from collections import Counter

from ckptscope.serving.scheduling.instance import Instance


class Census:
    """The dictionaries without values are ordered sets."""

    def __init__(self) -> None:
        self.live: dict[Instance, tuple[int, ...]] = {}  # with a process or a move, and their GPUs
        self.active: dict[Instance, None] = {}  # those of them that move, or hold GPU memory
        self.resting: dict[Instance, int] = {}  # the others that hold host RAM, with how much
        self.resting_bytes = 0
        self.tied: Counter[int] = Counter()  # how many live ones belong to each GPU

    def file(self, instance: Instance) -> None:
        """Take in whatever has changed of the instance."""
        self.resting_bytes -= self.resting.pop(instance, 0)
        self.tied.subtract(self.live.get(instance, ()))
        if instance.tier or instance.move:
            self.live[instance] = instance.gpus
            self.tied.update(instance.gpus)
        else:
            self.live.pop(instance, None)
        if instance.move or (instance.gpus and instance.gpu_bytes(instance.tier)):
            self.active[instance] = None
            return
        self.active.pop(instance, None)
        if instance.host:
            self.resting[instance] = instance.host
            self.resting_bytes += instance.host
