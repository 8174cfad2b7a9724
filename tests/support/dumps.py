import subprocess

from tieout.stack import system


def dump(db, *options):
    return subprocess.run([system.postgres_bin() / "pg_dump", *options, db.dsn], check=True, capture_output=True).stdout


def restore(db, script):
    command = [system.postgres_bin() / "psql", "-v", "ON_ERROR_STOP=1", db.dsn]
    subprocess.run(command, input=script, check=True, capture_output=True)


def copy(origin, destination, *options):
    restore(destination, dump(origin, *options))
