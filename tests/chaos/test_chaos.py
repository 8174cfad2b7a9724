import contextlib
import socket
import threading

import pytest

from tests.chaos.run import run


@pytest.mark.disruptive
def test_a_short_run_of_every_fault_breaks_no_guarantee(p):
    assert run(p, seed=1, messages=20_000, faults=15, pause=0.2) == []


@pytest.mark.parametrize(("without", "violation"), [("the inbox", "doubled"), ("the version guard", "went back")])
@pytest.mark.long
def test_the_checker_fails_when_a_guard_is_taken_away(p, without, violation):
    by_key = 'consistency = "key"'  # in commit order, what is read again is applied together with all that followed it
    found = run(p, seed=1, messages=6000, faults=2, pause=0.1, only=["rewind_offsets"], without=without, top=by_key)
    assert any(text.startswith(violation) for text in found)


@pytest.mark.long
def test_by_key_only_the_reads_in_between_fail_to_balance(p):
    only = ["kill_consumer", "rewind_offsets"]
    found = run(p, seed=1, messages=6000, faults=2, pause=0.1, only=only, top='consistency = "key"')
    assert {text.partition(":")[0] for text in found} == {"unbalanced"}


class CommitLoser:
    """A proxy to the target that passes on the first COMMIT after a handler's write, and cuts off its reply."""

    def __init__(self, port):
        self.lost = 0
        self._upstream = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._upstream))
            wrote = threading.Event()
            for ends in ((client, server), (server, client)):
                threading.Thread(target=self._pump, args=(*ends, wrote, ends[0] is server), daemon=True).start()

    def _pump(self, reader, writer, wrote, is_reply):
        with contextlib.suppress(OSError):
            while data := reader.recv(1 << 16):
                if b"insert into done" in data:
                    wrote.set()
                if is_reply and wrote.is_set() and b"COMMIT\0" in data and not self.lost:
                    self.lost += 1
                    break
                writer.sendall(data)
            writer.shutdown(socket.SHUT_RDWR)


def test_a_commit_whose_reply_is_lost_has_one_effect(p):
    p.target("create table done (n int)")
    p.configure(handlers='app.on("a")(lambda event, tx: tx.execute("insert into done values (1)"))').setup()
    p.emit(("a", 1, "T", None))
    proxy = CommitLoser(p.stack.target.port)
    p.drain(env={"TIEOUT_TARGET_DSN": p.target.dsn.replace(f":{p.stack.target.port}/", f":{proxy.port}/")})
    assert (proxy.lost, p.target("select * from done")) == (1, [(1,)])
