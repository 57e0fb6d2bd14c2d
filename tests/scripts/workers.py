"""Workers for test_isolation, in a module that a fresh process can import."""

import os
import time


def eventful(steps):
    def refuse():
        raise ValueError("refused")

    actions = {
        "first": os.getpid,
        "raises": refuse,
        "same process": os.getpid,
        "aborts": os.abort,
        "hangs": lambda: time.sleep(60),
        "last": os.getpid,
    }
    for name, action in actions.items():
        if name not in steps.recorded and (value := steps.attempt(name, action, seconds=1)):
            steps.record(name, value)


def spoilt(steps):
    steps.probe = lambda: 1 / 0
    steps.attempt("fault", lambda: 1 / 0)
    steps.record("after", True)


def dies_outside_a_step(steps):
    steps.record("started", True)
    os._exit(3)


def endless(steps):
    time.sleep(60)
