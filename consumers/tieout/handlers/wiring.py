"""Decides which of a pipeline's handlers takes a command or a reply."""

from tieout.config import Config
from tieout.handlers import receivers
from tieout.handlers.app import App
from tieout.handlers.emit import START, process_receiver
from tieout.handlers.handler import Handler
from tieout.handlers.mediator import Mediator
from tieout.model.errors import BadMessage, ConfigError, nearest
from tieout.model.messages import RawEvent


def wire(app: App, config: Config) -> None:
    mediator = Mediator(config.name, app.processes)
    by_receiver: dict[str, dict[str, Handler]] = {}
    for (receiver, type), handler in app.command_handlers.items():
        by_receiver.setdefault(receiver, {})[type] = receivers.Receiver(handler)
    for process in app.processes.values():
        by_receiver[process_receiver(process.name)] = {START: mediator.starter(process)}
        if process.on in app.event_handlers:
            raise ConfigError(
                f"{process.on} both starts the process {process.name} and has another handler. "
                "Leave out `on`, and call tieout.start from that handler."
            )
        if process.on:
            app.event_handlers[process.on] = mediator.starter(process)
    listeners = {kind: receivers.Listener(handler) for kind, handler in app.reply_handlers.items()}

    def for_command(command: RawEvent) -> Handler | None:
        if (types := by_receiver.get(command.aggregate)) is None:
            return None
        if command.type not in types:
            raise BadMessage(f"{command.aggregate} has no handler for {command.type!r}.{nearest(command.type, types)}")
        return types[command.type]

    def for_reply(reply: RawEvent) -> Handler | None:
        if reply.route.reply_to != config.name:
            return None
        if reply.route.correlation:
            return mediator.replies
        return listeners.get((reply.aggregate, reply.type)) or listeners.get((reply.aggregate, None))

    app.routers |= {"command": for_command, "reply": for_reply}
    app.observers.append(receivers.tracker(config))
