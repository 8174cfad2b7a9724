-- Lets a role emit events. It can read their ids and nothing else.
--   psql -1 -v ON_ERROR_STOP=1 -v role=shop -f grant_emitter.sql
grant usage on schema tieout to :"role";
grant insert, select (id) on tieout.outbox, tieout.binary_outbox to :"role";
grant usage on tieout.outbox_seq to :"role";
