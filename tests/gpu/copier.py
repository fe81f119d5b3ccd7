"""PyTorch threads that copy without a pause. It prints its pid, then evaluates what it reads."""

import os
import sys
import threading

import torch

rounds, failures = [0] * 4, []


def copy(number):
    here = torch.zeros(1 << 20, dtype=torch.int32, pin_memory=number % 2 == 1)
    there, other = torch.zeros(2, 1 << 20, dtype=torch.int32, device="cuda")
    started.wait()
    try:
        while True:
            there.copy_(here.fill_(rounds[number]), non_blocking=number == 1)
            assert other.copy_(there)[-1].item() == rounds[number]
            assert here.copy_(other)[0] == rounds[number]
            rounds[number] += 1
    except Exception as error:
        failures.append(repr(error))


torch.set_num_threads(1)
started = threading.Barrier(len(rounds) + 1)
for number in range(len(rounds)):
    threading.Thread(target=copy, args=[number], daemon=True).start()
started.wait()
print(os.getpid(), flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
