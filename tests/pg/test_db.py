from tieout.pg.db import source_of, target_of


def test_the_server_gives_up_on_a_vanished_host_within_a_minute(p):
    """Over TCP, these settings are read back from the server's own socket."""
    settings = ", ".join(f"current_setting('tcp_keepalives_{name}')::int" for name in ("idle", "interval", "count"))
    for open in (source_of, target_of):
        with open(p.configure().config) as db:
            ((idle, interval, count),) = db.rows(f"select {settings}")
            assert 0 < idle + interval * count <= 60
