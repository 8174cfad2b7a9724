"""A new kind of capture, whole: a table whose changes someone appends to a journal of JSON lines.

The only other thing that it needs is the call to `register`. Run as a script, this file is tieout with that kind.
"""

import json
import subprocess
import sys
import uuid
from pathlib import Path

import msgspec

import tieout
from tieout.capture import kinds
from tieout.capture.base import Capture
from tieout.cli import main
from tieout.kafka.publish import Publisher
from tieout.model.messages import Change, StoredRecord, kafka_key
from tieout.model.problems import Problem
from tieout.model.settings import Settings
from tieout.pipeline.job import Job


class JournalSettings(Settings, frozen=True):
    journal: str = ""  # the file. Each line is an id and its note, which is null for a delete

    @property
    def has_own_source(self):
        return True


def entries(settings):
    path = Path(settings.journal)
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class JournalRows(tieout.Source):
    key = ("id",)
    columns = {"id": "integer", "note": "text"}  # noqa: RUF012

    def __init__(self, settings):
        self.settings = settings

    def scan(self):
        return [{"id": id, "note": note} for id, note in dict(entries(self.settings)).items() if note is not None]


class JournalCapture(Capture[JournalSettings]):
    name = "journal"
    settings_type = JournalSettings

    def __init__(self, direction):
        super().__init__(direction)
        self.sent = {}

    def reader(self, name, settings):
        return JournalRows(settings)

    def jobs(self, stop):
        if self.sections:
            yield Job("journal", lambda _, target: self.flush(target, (), stop), every=0.1, lock="journal", feeds=True)

    def flush(self, target, replicas, stop):
        """A line's number is its version, so sending it again after a restart does no harm."""
        for name, settings in self.sections.items():
            lines = list(enumerate(entries(settings), 1))
            if news := lines[self.sent.get(name, 0) :]:
                Publisher(self.config).publish(self.record(name, number, *entry) for number, entry in news)
                self.sent[name] = len(lines)

    def record(self, name, version, id, note):
        image = msgspec.Raw(msgspec.json.encode(None if note is None else {"id": str(id), "note": note}))
        change = Change(1, "change", name, (str(id),), version, uuid.UUID(int=version), image)
        return StoredRecord(self.shared_topic, kafka_key(name, change.key).encode(), msgspec.json.encode(change))

    def problems(self, target, replicas):
        for replica in replicas:
            if not Path(replica.spec.settings.journal).exists():
                yield Problem("journal", replica.name, f"The journal of {replica.name} is gone.", "Put it back.")


def test_a_new_kind_is_set_up_streamed_reconciled_cut_over_and_removed(p):
    from tests.support.pipeline import KAFKA, eventually

    journal, command = p.folder / "notes.jsonl", [sys.executable, __file__]

    def cli(*arguments, status=0):
        with p.exported():
            done = subprocess.run([*command, *arguments], cwd=p.folder, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def write(*lines):
        with journal.open("a") as file:
            file.write("".join(json.dumps(line) + "\n" for line in lines))

    def notes():
        return dict(p.target("select id, note from notes"))

    write([1, "one"], [2, "two"], [3, "three"], [2, None])
    p.configure(f'[tables.notes]\ncapture = "journal"\njournal = "{journal}"', source=False, stream=KAFKA)
    assert "no kind of `capture`" in p.cli("setup", status=2)
    assert f"would create the topic {p.name}.journal" in cli("setup", "--dry-run")
    cli("setup")
    cli("run", "--until-idle")
    assert notes() == {1: "one", 3: "three"}

    with p.exported():
        p.processes.append(consumer := subprocess.Popen([*command, "run"], cwd=p.folder))
    consumer.log = journal
    write([1, "changed"], [4, "four"])
    eventually(notes, {1: "changed", 3: "three", 4: "four"})
    eventually(lambda: p.target.one(f"select succeeded_at is not null from {p.state}.jobs where name = 'journal'"))

    p.target("update notes set note = 'damaged' where id = 3; delete from notes where id = 4")
    assert "1 missing, 1 changed" in cli("reconcile", status=1)
    assert "notes is diverged" in cli("status", status=1)
    assert "2 repaired" in cli("reconcile", "--repair")
    assert notes() == {1: "changed", 3: "three", 4: "four"}
    assert "The target is the master now" in cli("cutover", "notes", "--quiet-for", "10ms")
    cli("status")
    consumer.terminate()
    assert consumer.wait(20) == 0

    journal.rename(moved := journal.with_suffix(".old"))
    consumer.log = moved
    assert "The journal of notes is gone. Put it back." in cli("status", status=1)
    assert f"delete the topic {p.name}.journal" in cli("teardown", "--yes")


if __name__ == "__main__":
    kinds.register(JournalCapture)
    main()
