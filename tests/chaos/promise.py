"""The promise: within 30 s of any mishap the copy is right or status is not green, and status's remedies work."""

import contextlib
import random
import re
import time

import psycopg

from tests.chaos.mishaps import SECTIONS, TABLES, World

PROMISED_SECONDS = 30
_RECOVERY_SECONDS = 120
_PATIENCE_SECONDS = 5  # for what status says will end by itself

_COMMAND = re.compile(
    r"tieout (run|heal|dlq list|setup(?: --adopt \w+)?|reconcile(?: (?:\w+ )?--repair)(?: --[\w-]+)*)"
)

HANDLERS = """
import os
if os.environ.get("WITHOUT") == "the watch":
    from tieout.reconcile import replica_watch
    replica_watch.tend = replica_watch.sights = lambda *_, **__: []
"""


def run(p, *, seed, rounds, only=None, env=None, promised=PROMISED_SECONDS, report=print):
    """Returns the first violation, in a list. Mishaps come in shuffled passes over the menu, or over `only`."""
    rng, began, plan = random.Random(seed), time.monotonic(), []
    world = World(p, rng)
    p.configure(SECTIONS, top='owner = "tests"' * (seed % 2), handlers=HANDLERS).setup()
    p.start(env=env)
    for number in range(rounds + 1):  # the first has no mishap
        drawn = []
        for _ in range(rng.randint(1, 3) if number else 0):
            plan = plan or rng.sample(menu := only or World.MENU, len(menu))
            drawn.append((plan.pop(), rng.choice(list(TABLES))))
        report(f"{time.monotonic() - began:5.0f} s: round {number}, {', '.join(map(' '.join, drawn))}")
        for mishap, table in drawn:
            getattr(world, mishap)(table)
        if violation := _follow_status(p, world, env, promised, report):
            return [f"round {number} of seed {seed}: {violation}"]
    return []


def _follow_status(p, world, env, promised, report):
    """Do what status says, and nothing else, until it is green over a right copy."""
    began = acted = time.monotonic()
    while True:
        looked, problems = time.monotonic(), p.status().problems
        if not problems and not (differing := world.differences()):
            return None
        if not problems and looked - acted > promised:
            return f"green over a wrong copy of {', '.join(differing)}"
        if problems and looked - began > _RECOVERY_SECONDS:
            return f"its remedies do not turn it green: {' '.join(problem.text for problem in problems)}"
        due = [one for one in problems if one.severity == "error" or looked - acted > _PATIENCE_SECONDS]
        if due and _remedy(p, world, [problem.text for problem in due], env, report):
            acted = time.monotonic()
        time.sleep(0.3)


def _remedy(p, world, texts, env, report):
    """Returns whether there was anything to do."""
    for chore in [chore for chore in world.chores if re.search(chore[0], " ".join(texts))]:
        world.chores.remove(chore)
        with contextlib.suppress(psycopg.ProgrammingError):  # its table may have been dropped
            p.target(chore[1])
    commands = dict.fromkeys(command for text in texts for command in _COMMAND.findall(text)[::-1])
    for command in commands:
        if command != "run":
            report(f"         tieout {command}")
            p.cli(*command.replace("dlq list", "dlq replay --all").split(), status=None)
        elif p.processes[-1].poll() is not None:
            report("         tieout run")
            p.start(env=env)
    return bool(commands)
