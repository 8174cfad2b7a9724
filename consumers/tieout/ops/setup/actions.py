"""Setting a pipeline up, changing its topics and connectors, and removing it."""

from tieout.capture.connector.settings import connect_of
from tieout.guards import hazards
from tieout.handlers.loading import load_app
from tieout.model.errors import ConfigError, counted
from tieout.model.problems import refuse
from tieout.ops.operations import Action, Operations, Outcome, Preview
from tieout.ops.setup import teardown, topics
from tieout.ops.setup.install import set_up
from tieout.pg.db import source_of


class SetUpPipeline(Action, frozen=True):
    title = "Set up"
    skip: tuple[str, ...] = ()
    adopt: tuple[str, ...] = ()
    new_target: bool = False

    def plan(self, operations: Operations) -> Preview:
        steps: list[str] = []
        direction = operations.direction
        left = set_up(direction, steps.append, self.skip, self.adopt, dry_run=True, new_target=self.new_target)
        return Preview([*(f"  would {step}" for step in steps), *left, "Nothing was changed."], good=not left)

    def apply(self, operations: Operations) -> Outcome:
        name = operations.config.name
        if left := set_up(operations.direction, operations.report, self.skip, self.adopt, new_target=self.new_target):
            return Outcome("\n".join([f"{name} is set up, except for {counted(len(left), 'table')}:", *left]), False)
        return Outcome(f"{name} is set up.", hint="If no consumer is running yet: tieout run")


class TearDown(Action, frozen=True):
    title = "Tear down"
    asks = True
    skip: tuple[str, ...] = ()
    outbox: bool = False
    accept_loss: bool = False

    def plan(self, operations: Operations) -> Preview:
        whole = teardown.as_installed(operations.direction)
        lost = teardown.refuse_harm(whole, self.skip, outbox=self.outbox, accept_loss=self.accept_loss)
        return Preview(
            [f"Remove {operations.config.name}, with its topics, inbox and ledger{lost and f', losing {lost}'}?"]
        )

    def apply(self, operations: Operations) -> Outcome:
        for direction in reversed(teardown.as_installed(operations.direction).both):
            with direction.naming_errors():
                teardown.remove(direction, operations.report, skip=self.skip, outbox=self.outbox)
        stays = "The outbox and tieout.emit stay. If the application does not use them: tieout teardown --outbox"
        return Outcome(
            f"{operations.config.name} is removed.", hint=stays * (operations.config.installs and not self.outbox)
        )


class Repartition(Action, frozen=True):
    title = "Add partitions"
    partitions: int

    def apply(self, operations: Operations) -> Outcome:
        topics.repartition(operations.direction, self.partitions, operations.report)
        return Outcome("")


class Rewind(Action, frozen=True):
    title = "Rewind"
    asks = True

    def plan(self, operations: Operations) -> Preview:
        if (app := load_app(operations.config)).command_handlers or app.processes:
            raise ConfigError(
                "That would run this pipeline's commands again. Rebuild in a pipeline that only subscribes."
            )
        name = operations.config.name
        return Preview([f"Forget which events {name} has handled, so that its handlers run on all of them again?"])

    def apply(self, operations: Operations) -> Outcome:
        for step in topics.rewind(operations.config):
            operations.report(step)
        return Outcome("Empty the tables that the handlers fill, then run: tieout run")


class SteerConnector(Action, frozen=True):
    title = "Steer the connector"
    order: str  # pause, resume or restart
    second: bool = False

    def apply(self, operations: Operations) -> Outcome:
        connect = connect_of(operations.config, wal=self.second)
        if connect.settings() is None:
            raise ConfigError(f"There is no connector {connect.name}. Run: tieout setup")
        if self.order != "pause":
            with source_of(operations.config) as source:
                refuse(hazards.of_streaming(operations.config, source))
        if self.order != "resume":
            connect.stop()
        if self.order != "pause":
            connect.start()
        return Outcome(f"{connect.name} is {connect.status().state}.")
