"""Work out the pipe protocol from what was asked and what was sent. None: it could not be seen."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from ckptscope.decoders.exchanges import Exchange
from ckptscope.experiments.protocol.steps import ACTIONS, Heard, Session

Facts = dict[str, int | str | None]
_Value = TypeVar("_Value", int, str)
_UUID = 16


def agreed(values: Iterable[_Value]) -> _Value | str | None:
    """The one value that was seen, or all of them as text."""
    found = sorted(set(values))
    return found[0] if len(found) == 1 else ", ".join(map(str, found)) or None


def _telling(samples: Sequence[tuple[Hashable, bytes]], skip: int | None = None) -> int | None:
    """The first word that is the same for the same label, and differs between labels."""
    labels = {label for label, _ in samples}
    for at in range(0, min((len(data) for _, data in samples), default=0), 4):
        pairs = {(label, data[at : at + 4]) for label, data in samples}
        if at != skip and 1 < len(labels) == len(pairs) == len({word for _, word in pairs}):
            return at
    return None


def _carrying(samples: Sequence[tuple[int, Exchange]]) -> int | None:
    """The first word that always holds the value that was asked for."""
    if not any(value for value, _ in samples):
        return None
    offsets = range(0, min(len(exchange.message) for _, exchange in samples), 4)
    return next((at for at in offsets if all(e.word(at) == value for value, e in samples)), None)


def _word(found: Iterable[Exchange], at: int | None, reply: bool = False) -> int | str | None:
    return None if at is None else agreed(e.reply_word(at) if reply else e.word(at) for e in found)


def _device_map(restores: Sequence[Heard]) -> tuple[Facts, dict[int, range]]:
    """Also the bytes of each step's command that are its pairs."""
    firsts, orders, strides, spans = [], [], [], {}
    for each in restores:
        uuids = [bytes.fromhex(uuid) for pair in each.step["pairs"] for uuid in pair]
        places = [each.command.message.find(uuid) for uuid in uuids]
        if not uuids or -1 in places:
            continue
        firsts.append(min(places))
        spans[each.step["start_ns"]] = range(min(places), min(places) + _UUID * len(uuids))
        if len(set(uuids)) == len(uuids):
            orders.append("old, new" if places[0] < places[1] else "new, old")
            strides += [places[2] - places[0]] if len(places) > 2 else []
    facts: Facts = {
        "pairs.count_offset": _carrying([(len(h.step["pairs"]), h.command) for h in restores]),
        "pairs.offset": (first := agreed(firsts)),
        "pairs.order": agreed(orders),
        "pairs.bytes": (stride := agreed(strides)),
        "pairs.room": None,
    }
    if isinstance(first, int) and isinstance(stride, int):
        facts["pairs.room"] = (len(restores[0].command.message) - first) // stride
    return facts, spans


def _replies(steps: Sequence[Heard]) -> Facts:
    acts = [h for h in steps if h.step["verb"] in ACTIONS]
    done = [h for h in steps if not h.step["in_wrong_state"]]
    refused = [h for h in acts if h.step["in_wrong_state"] and not h.step["pairs"]]
    samples = [(h.step["in_wrong_state"], h.command.reply) for h in (*done, *refused)]
    result = _telling(samples)
    state = _telling([(h.step["state"], h.command.reply) for h in done])
    return {
        "reply.bytes": agreed(len(h.command.reply) for h in steps),
        "result.offset": result,
        "result.success": _word((h.command for h in done), result, reply=True),
        "result.wrong_state": _word((h.command for h in refused), result, reply=True),
        "state.offset": state,
        **{
            f"state.{name}": _word(
                (h.command for h in done if h.step["state"] == name), state, True
            )
            for name in ("running", "locked", "checkpointed")
        },
    }


def _unexplained(messages: Iterable[tuple[Exchange, range]], fields: set[object]) -> str:
    words = {
        at
        for exchange, pairs in messages
        for at in range(0, len(exchange.message), 4)
        if at not in fields and at not in pairs and exchange.word(at)
    }
    return ", ".join(map(str, sorted(words)[:16])) + ", ..." * (len(words) > 16) or "none"


def infer(session: Session, steps: Sequence[Heard]) -> Facts:
    def commands(wanted: Callable[[str], bool]) -> list[Exchange]:
        return [h.command for h in steps if wanted(h.step["verb"])]

    connects = [h.exchanges[0] for h in steps]
    handshakes = [h.exchanges[1] for h in steps if len(h.exchanges) > 2]
    acts = [h for h in steps if h.step["verb"] in ACTIONS]
    kinds = {
        "handshake": handshakes,
        "get_state": commands("state".__eq__),
        "action": commands(ACTIONS.__contains__),
        "toggle": commands("toggle".__eq__),
    }
    op = _telling([(kind, e.message) for kind, found in kinds.items() for e in found])
    action = _telling([(h.step["verb"], h.command.message) for h in acts], skip=op)
    timeout = _carrying([(h.step["timeout_ms"], h.command) for h in acts])
    pairs, spans = _device_map([h for h in acts if h.step["verb"] == "restore"])
    named = all([e.pipe, e.answer_pipe] == session["named_pipes"] for e in connects)
    sent = [(h.command, spans.get(h.step["start_ns"], range(0))) for h in steps]
    sent += [(exchange, range(0)) for exchange in handshakes]
    facts: Facts = {
        "thread.names_the_pipes": "yes" if named and connects else "no",
        "connect.bytes": agreed(len(e.message) for e in connects),
        "connect.word": _word(connects, 0),
        "connect.reply_bytes": agreed(len(e.reply) for e in connects),
        "connect.messages_before_command": min((len(h.exchanges) - 1 for h in steps), default=None),
        "command.bytes": agreed(len(exchange.message) for exchange, _ in sent),
        "opcode.offset": op,
        **{f"opcode.{kind}": _word(found, op) for kind, found in kinds.items()},
        "action.offset": action,
        **{f"action.{name}": _word(commands(name.__eq__), action) for name in ACTIONS},
        "timeout_ms.offset": timeout,
        **pairs,
        "command.other_words": _unexplained(
            sent, {op, action, timeout, pairs["pairs.count_offset"]}
        ),
        **_replies(steps),
    }
    if not kinds["toggle"]:
        facts["opcode.toggle"] = session.get("probed_toggle")
    return facts
