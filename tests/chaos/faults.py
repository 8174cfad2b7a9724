"""What goes wrong. Each fault undoes itself; the next may begin before the pipeline has recovered from it."""

import contextlib
import signal
import threading
import time

import psycopg

from tests.chaos.workload import ACCOUNTS
from tests.support.pipeline import eventually

_FREEZE_SECONDS = 8  # past the group's session timeout


class Faults:
    def __init__(self, p, rng, env):
        self.p, self.stack, self.rng, self.env = p, p.stack, rng, env
        self.consumers = [self._start(place) for place in range(3)]
        self.damaged = set()
        self.killed = set()
        self._later = []

    def menu(self):
        single = ["kill_consumer"] * 3 + ["freeze_consumer", "cut_connections", "rewind_offsets"] * 2
        single += ["poison", "damage_and_repair", "kill_connect", "kill_broker", "kill_source", "kill_target"]
        return single + (
            ["kill_leader", "lose_acknowledgements", "too_few_replicas"] if len(self.stack.brokers) > 1 else []
        )

    def _start(self, place):
        return self.p.start(env=self.env | ({"BATCH": "50"} if place else {}))

    def revive(self):
        """One that cannot reach a service at its start says so and exits. An orchestrator would start it again."""
        for place, consumer in enumerate(self.consumers):
            if consumer.poll() == 1 and consumer.log.read_text().startswith("error: "):
                self.killed.add(consumer)
                self.consumers[place] = self._start(place)

    def finish(self):
        for thread in self._later:
            thread.join()
        for db in (self.p.source, self.p.target):
            db.disconnect()
        eventually(lambda: self.revive() or self.p.status().consumers, 3, 180)

    def _after(self, seconds, action):
        self._later.append(threading.Timer(seconds, action))
        self._later[-1].start()

    def kill_consumer(self):
        place = self.rng.randrange(3)
        self.killed.add(self.consumers[place])
        self.consumers[place].kill()
        self.consumers[place] = self._start(place)

    def freeze_consumer(self):
        consumer = self.rng.choice(self.consumers)
        consumer.send_signal(signal.SIGSTOP)
        self._after(_FREEZE_SECONDS, lambda: consumer.send_signal(signal.SIGCONT))

    def cut_connections(self):
        ours = (
            "select pg_terminate_backend(pid) from pg_stat_activity where datname = current_database() "
            "and pid <> pg_backend_pid()"
        )
        self._sql(self.rng.choice([self.p.source, self.p.target]), ours)

    def rewind_offsets(self):
        self._sql(
            self.p.target,
            f"update {self.p.state}.progress set next_offset = greatest(0, "
            f"next_offset - {self.rng.randrange(200, 1000)})",
        )

    def poison(self):
        self._sql(self.p.source, f"select move({self.rng.randint(1, ACCOUNTS)}, 0, 'poison')")
        self._sql(self.p.source, "insert into items select -nextval('stamps'), 0, 'poison'")

    def damage_and_repair(self):
        ids = self.rng.sample(range(1, ACCOUNTS + 1), 20)
        self.damaged.update(ids)
        self._sql(self.p.target, f"update accounts set note = 'damaged' where id = any (array{ids})")
        self._after(0, lambda: self.p.cli("reconcile", "accounts", "--repair", status=None))

    def kill_connect(self):
        self._crash(self.stack.connect)

    def kill_broker(self):
        self._crash(self.rng.choice(self.stack.brokers))

    def kill_source(self):
        self._crash(self.stack.source)

    def kill_target(self):
        self._crash(self.stack.target)

    def kill_leader(self):
        self._crash(self._leader(), seconds=5)

    def lose_acknowledgements(self):
        """The leader takes what was sent only after the producer has given up on an answer, and sent it again."""
        leader = self._leader().process()
        leader.suspend()
        time.sleep(3)
        leader.resume()

    def too_few_replicas(self):
        self._crash(*self.stack.brokers[1:], seconds=6)

    def _leader(self):
        def leader():
            with contextlib.suppress(Exception):  # the cluster may not be over the last fault
                topic = self.rng.choice(self.p.topics)
                return max(0, self.p.cluster._admin.list_topics(topic, timeout=5).topics[topic].partitions[0].leader)

        return self.stack.brokers[eventually(leader) - 1]

    def _crash(self, *services, seconds=0):
        for service in services:
            service.kill()
        time.sleep(seconds)
        for service in services:
            service.launch()
        for service in services:
            service.wait_ready()

    def _sql(self, db, statement):
        """A frozen consumer may hold the rows, and a writer may deadlock with us: then the fault is tried again."""

        def attempt():
            with contextlib.suppress(psycopg.OperationalError), db.connect(options="-c lock_timeout=500") as conn:
                conn.execute(statement)
                return True

        eventually(attempt)
