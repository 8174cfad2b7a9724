from tests.support.mariadb import maria, mariadb_server
from tests.support.registry import registry

__all__ = ["maria", "mariadb_server", "registry"]
