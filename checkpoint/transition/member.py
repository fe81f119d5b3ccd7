"""One process's part in a transition."""

from __future__ import annotations

from ckptscope.checkpoint.coordination.hold import Hold
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.transition.result import MemberResult
from ckptscope.errors import code_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.checkpoint.transition.steps import StepName


class Member:
    """A process, where it stands, and what a transition has done to it."""

    def __init__(self, client: Client) -> None:
        self.client, self.pid = client, client.pid
        self.hold: Hold | None = None
        self.was = State.UNKNOWN  # when the transition began
        self.state = State.UNKNOWN  # when we last heard
        self.error: BaseException | None = None
        self.seconds: dict[str, float] = {}
        self.movable_bytes = 0  # what a park can take off the GPU
        self.has_store = False  # we have chosen one for its image
        # The rest is written only by the journal.
        self.home = State.UNKNOWN  # where an undo takes it
        self.is_ours = False  # our steps, and nobody else's, have taken it from there
        self.pending: StepName | None = None  # a step that was begun and has not been answered
        self.applied_map: dict[bytes, bytes] = {}  # the device map of our restore

    def announce(self, activity: State | None) -> None:
        if self.hold and self.hold.fd >= 0:
            self.hold.announce(activity)

    def result(self) -> MemberResult:
        message = code = None
        if error := self.error:
            message, code = str(error) or type(error).__name__, code_of(error)
        return MemberResult(self.pid, self.state, message, code, dict(self.seconds))
