"""Which processes a job has. A tree's members come and go, so they are looked for again."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.errors import InUse, NoProcess
from ckptscope.checkpoint.host.log import WARNING, log
from ckptscope.checkpoint.transition.member import Member


def _key(client: Client) -> tuple[int, int | None]:
    return client.pid, client.started


class Roster:
    """The `roots` themselves, or with `tree` every CUDA process at or below them.

    A member stays one when it leaves the tree, as it does when its parent dies.
    """

    def __init__(self, roots: Sequence[Client], tree: bool, backend: str | None = None) -> None:
        self.roots, self.is_tree, self._backend = [*roots], tree, backend
        self._members: list[Client] = []  # replaced and never changed: other threads may read it
        self.pids: list[int] = []

    @property
    def clients(self) -> list[Client]:
        """The members as last seen. If there are none, the roots, which then say why."""
        return self._members or self.roots

    def look(self) -> list[Client]:
        """Find the members anew, and return `clients`."""
        for root in self.roots:
            found = []
            if self.is_tree and not root.has_exited():
                for pid in {*service.cuda_descendants(root.pid)} - {os.getpid()}:
                    with suppress(NoProcess):
                        found.append(Client(pid, self._backend))
            found.sort(key=lambda each: (each.started, each.pid))
            is_member = not self.is_tree or service.find_service_thread(root.pid)
            self._add([root, *found] if is_member else found)
        self.pids = [client.pid for client in self.clients]
        return self.clients

    def recall_suspended(self) -> list[Client]:
        """Add those that were suspended with the tree and have left it. Return those that died."""
        from ckptscope.checkpoint.admission import needs

        members = self._members if self.is_tree else []
        recorded = {_key(each): each for client in members for each in needs.tree_of(client)}
        self._add(each for each in recorded.values() if not each.has_exited())
        known = {*map(_key, self._members)}
        return [each for key, each in recorded.items() if key not in known]

    def forget_the_dead(self) -> None:
        if not self.is_tree:
            return
        living = []
        for client in self._members:
            if client.has_exited() or not service.find_service_thread(client.pid):
                log(WARNING, "Process %d has exited or left CUDA, and so its job", client.pid)
            else:
                living.append(client)
        self._members, self.pids = living, [client.pid for client in living] or self.pids

    def newcomers(self, taken: Iterable[Member]) -> list[Client]:
        """Return the processes that have begun to use CUDA since `taken` were the members."""
        if not self.is_tree:
            return []
        self.look()
        known = {_key(member.client) for member in taken}
        return [c for c in self._members if _key(c) not in known and not c.has_exited()]

    def refuse_newcomers(self, taken: Iterable[Member]) -> None:
        for client in self.newcomers(taken):
            raise InUse(
                f"Process {client.pid} of the tree began to use CUDA meanwhile. "
                "Try again once the program has finished starting."
            )

    def _add(self, clients: Iterable[Client]) -> None:
        known = {_key(client): client for client in self._members}
        for client in clients:
            known.setdefault(_key(client), client)
        self._members = [*known.values()]
