-- The connector's own role. `tieout setup` grants it the little that it needs.
\getenv password TIEOUT_CONNECTOR_PASSWORD
create role debezium login replication password :'password';
