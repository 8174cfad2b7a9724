import json
from uuid import uuid4

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

import tieout
from tieout.handlers.machine import Machine, correlation, plan_of
from tieout.model.messages import Route
from tieout.store.processes import Instance

STEPS = [
    tieout.Step("charge", "bank", "Charge", undo="Refund", retries=1),
    tieout.Step("reserve", "stock", "Reserve", undo="Release", retries=1),
    tieout.Step("notify", "mail", "Notify", retries=0),
]


def begun(steps=STEPS):
    process = tieout.App().process("order", steps)
    machine = Machine(Instance(uuid4(), "order", "7", plan_of(process), msgspec.Raw(b'{"n": 1}')), process, "shop")
    machine.advance()
    return machine


def answer(machine, command, outcome="done", payload=b'"so"'):
    machine.hear(Route("shop", command.route.correlation, None, command.id, outcome), payload)


def order(machine, what):
    sent = machine.one.awaited or machine.one.unanswered
    machine.hear(Route("shop", correlation(machine.one.id, "", False), None, sent and sent.id, what), b'"someone"')


@settings(max_examples=400)
@given(st.data())
def test_in_any_order_of_replies_and_timeouts_it_ends_with_all_effects_or_none(data):
    machine, effects, served, replies = begun(), set(), [], []

    def serve(command, refuse):
        """As a receiver does: a key's commands in order, and each step once."""
        done = command.route.correlation in effects or not (refuse and "/do/" in command.route.correlation)
        effects.update([command.route.correlation] * done)
        served.append(command)
        replies.append((command, "done" if done else "refused"))

    def waiting(receiver):
        return [c for c in machine.commands if c not in served and receiver in (None, c.receiver)]

    for move in data.draw(
        st.lists(
            st.sampled_from(["bank", "stock", "mail", "reply", "again", "timeout", "cancel", "retry"]), max_size=30
        )
    ):
        if waiting(move):
            serve(waiting(move)[0], data.draw(st.booleans()))
        elif move == "reply" and replies:
            receiver = data.draw(st.sampled_from(replies))[0].receiver
            replies.remove(first := next(reply for reply in replies if reply[0].receiver == receiver))
            answer(machine, *first)
        elif move == "again" and (known := [c for c in served if c.route.correlation in effects]):
            answer(machine, data.draw(st.sampled_from(known)))
        elif move == "timeout":
            answer(machine, machine.commands[-1], "timeout")
        elif move in ("retry", "cancel"):
            order(machine, move)
    while waiting(None) or replies:
        serve(waiting(None)[0], False) if waiting(None) else answer(machine, *replies.pop(0))

    standing = {step.name for step in STEPS[:2] if correlation(machine.one.id, step.name, False) in effects}
    undone = {step.name for step in STEPS if correlation(machine.one.id, step.name, True) in effects}
    notified = correlation(machine.one.id, "notify", False) in effects  # which cannot be undone
    ends = [("completed", set(), True), ("compensated", standing, False), ("stuck", standing, True)]
    assert (machine.one.state, undone, notified) in ends
    assert machine.one.state != "completed" or len(effects) == 3


def test_a_refusal_compensates_in_reverse_with_each_steps_own_result():
    refund = tieout.Step("charge", "bank", "Charge", undo="Refund", undo_payload=lambda run: run.results["charge"])
    machine = begun([refund, *STEPS[1:]])
    for outcome in ("done", "done", "refused", "done", "done"):
        answer(machine, machine.commands[-1], outcome, json.dumps(machine.commands[-1].type).encode())
    assert [(command.type, command.payload) for command in machine.commands[3:]] == [
        ("Release", '{"n": 1}'),
        ("Refund", '"Charge"'),
    ]
    assert (machine.one.state, machine.one.why) == ("compensated", "notify was refused: Notify")


def test_a_running_process_keeps_its_plan_and_sticks_on_a_step_that_has_gone():
    machine = begun()
    changed = Machine(
        machine.one, tieout.App().process("order", [tieout.Step("check", "fraud", "Check"), STEPS[0], STEPS[2]]), "shop"
    )
    answer(changed, machine.commands[0])
    assert (changed.commands, machine.one.state) == ([], "stuck")
    assert "The step reserve of order is no longer declared" in machine.one.why
    order(machine, "retry")
    assert (machine.one.state, machine.commands[-1].type) == ("running", "Reserve")


def test_giving_up_on_a_refused_compensation_is_not_called_compensated():
    machine = begun()
    for outcome in ("done", "refused", "refused"):
        answer(machine, machine.commands[-1], outcome)
    assert (machine.one.state, machine.one.why) == ("stuck", "The compensation of charge was refused: so")
    order(machine, "cancel")
    assert machine.one.state == "stuck"
    order(machine, "abandon")
    assert (machine.one.state, machine.one.given_up) == ("abandoned", ["charge"])


def test_a_step_whose_receiver_or_compensation_has_changed_is_not_sent():
    for edit in ({"receiver": "other bank"}, {"undo": None}):
        machine = begun()
        answer(machine, machine.commands[0])
        steps = [msgspec.structs.replace(STEPS[0], **edit), *STEPS[1:]]
        changed = Machine(machine.one, tieout.App().process("order", steps), "shop")
        answer(changed, machine.commands[1], "refused")
        assert (changed.commands, machine.one.state) == ([], "stuck")


def test_a_cancel_waits_for_a_step_that_cannot_be_undone():
    machine = begun()
    for _ in range(2):
        answer(machine, machine.commands[-1])
    order(machine, "cancel")
    answer(machine, machine.commands[-1])
    assert (machine.one.state, len(machine.commands)) == ("completed", 3)
