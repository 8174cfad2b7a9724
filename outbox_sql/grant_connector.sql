-- What Debezium's role needs besides LOGIN and REPLICATION. It needs no right on the captured tables.
--   psql -1 -v ON_ERROR_STOP=1 -v name=erp -v role=debezium -f grant_connector.sql
\set schema tieout_capture_ :name
grant usage on schema tieout, :"schema" to :"role";
grant execute on function :"schema".fence, :"schema".require_slot to :"role";
