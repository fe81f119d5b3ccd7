"""Sends tensors to a child by torch.multiprocessing. It prints its pid, then evaluates lines."""

import os
import sys

import torch
import torch.multiprocessing


def add_to_each(inbox, outbox):
    held = []
    while True:
        held += inbox.get()
        for tensor in held:
            tensor += 1
        outbox.put([float(tensor.mean()) for tensor in held])


def one_round():
    """Send one more tensor. Return the means of all of them, in the child and here."""
    sent.append(torch.zeros(8 << 20, device="cuda"))
    inbox.put(sent[-1:])
    return outbox.get(timeout=40), [float(tensor.mean()) for tensor in sent]


if __name__ == "__main__":
    spawning, sent = torch.multiprocessing.get_context("spawn"), []
    inbox, outbox = spawning.Queue(), spawning.Queue()
    spawning.Process(target=add_to_each, args=(inbox, outbox), daemon=True).start()
    os.write(1, b"%d\n" % os.getpid())
    for line in sys.stdin:
        print(repr(eval(line)), flush=True)
