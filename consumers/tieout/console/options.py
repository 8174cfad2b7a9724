"""How the console was started."""

from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from tieout.model.errors import ConfigError, hide

_SHORTEST_TOKEN = 16  # A token of this length cannot be guessed, so logins need no rate limit.
_EVERY_ADDRESS = ("0.0.0.0", "::")


@dataclass(frozen=True)
class Options:
    config_file: Path
    listen: tuple[str, int]
    token: str = field(repr=False)
    read_only: bool
    url: str | None
    traces: str

    def __post_init__(self) -> None:
        if len(self.token) < _SHORTEST_TOKEN:
            raise ConfigError(
                f"TIEOUT_CONSOLE_TOKEN is shorter than {_SHORTEST_TOKEN} characters. "
                "Set a longer one, or unset it to have one made."
            )
        hide(self.token)
        for option, url in (("--url", self.address), ("--traces", self.traces)):
            if not (url.startswith(("http://", "https://")) and host_of(url)):
                raise ConfigError(f"{option} takes an address such as https://ops.example.com/, not {url!r}.")

    @property
    def address(self) -> str:
        host, port = self.listen
        host = "localhost" if host in _EVERY_ADDRESS else f"[{host}]" if ":" in host else host
        return self.url or f"http://{host}:{port}/"

    @property
    def hosts(self) -> set[str | None]:
        """The names that it answers to. Any other may be a stranger's, pointed at this machine."""
        return {"localhost", "127.0.0.1", "::1", host_of(self.address), *{self.listen[0]}.difference(_EVERY_ADDRESS)}

    @property
    def prefix(self) -> str:
        return urlsplit(self.address).path.rstrip("/")


def host_of(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
