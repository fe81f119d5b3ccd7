"""Drive support/allocator.py under the direct path, as a client that knows nothing of that path."""

import ast
import sys
from pathlib import Path

from ckptscope.checkpoint.driver.protocol import Action, Op
from ckptscope.checkpoint.shim import channel, preload
from ckptscope.checkpoint.shim.orders import Order
from support.guard import refusal, send
from support.standin import ROOT, Target, wait_for

ALLOCATOR = [sys.executable, Path(__file__).with_name("allocator.py")]
PATTERN = str(ROOT / "experiments" / "measure" / "pattern.ptx")


def _listed(orders):
    return [Order(name, str(argument)) for name, argument in orders.items()]


class Program(Target):
    def __init__(self, card, env=None, stderr=None, **settings):
        preloads = f"{preload.library()} {card.env.get('LD_PRELOAD', '')}"
        variables = {f"CKPTSCOPE_{name.upper()}": str(value) for name, value in settings.items()}
        env = {"LD_PRELOAD": preloads, "CKPTSCOPE_DIRECT": "1", **variables, **(env or {})}
        super().__init__(card.popen(ALLOCATOR, env, stderr=stderr))

    def __call__(self, code):
        return ast.literal_eval(self.ask(code))

    def act(self, action):
        """Return the result and the driver's state."""
        return send(self, Op.ACTION, Action[action.upper()])

    def do(self, *actions):
        for action in actions:
            failure = self.refusal(PARK=1) if action == "park" else self.act(action)[0]
            assert not failure, (action, failure, self.order())

    def status(self):
        return channel.ask(self.pid)

    def order(self, **orders):
        return channel.ask(self.pid, *_listed(orders)).direct

    def refusal(self, **orders):
        return refusal(self, *_listed(orders))

    def settled(self):
        wait_for(lambda: not channel.ask(self.pid).busy)
        wait_for(lambda: "ckptscope" not in self.threads())  # a worker outlives its job by a moment
        return self.order()

    def cycle(self, park=False):
        """Return what the direct path did on the way out, and on the way in."""
        self.do(
            *(("lock", "park", "unlock") if park else ("lock", "checkpoint", "restore", "unlock"))
        )
        assert self.intact()
        outcomes = self.order().outcomes
        return outcomes.get("checkpoint"), outcomes.get("restore")
