-- What the role in source.dsn needs when it does not own our schemas, besides SELECT on the captured tables.
-- It reads the messages, writes fences, and prunes what has been accounted for.
--   psql -1 -v ON_ERROR_STOP=1 -v name=erp -v role=tieout -f grant_consumer.sql
\set schema tieout_capture_ :name
\set trigger_schema tieout_trigger_ :name
grant usage on schema tieout, :"schema", :"trigger_schema" to :"role";
grant execute on function :"schema".fence to :"role";
grant select on tieout.versions, tieout.events, :"schema".pipeline, :"schema".captured, :"schema".fences,
                :"schema".changes to :"role";
grant select, usage on :"schema".versions to :"role";
grant select, insert, update, delete on :"schema".topics to :"role";
grant select, update (accounted, relayed, target, missing) on tieout.pipelines to :"role";
grant select, delete on tieout.outbox, tieout.binary_outbox, :"schema".changelog, :"schema".oversize,
                        :"schema".beats, :"schema".commits to :"role";
grant insert on tieout.outbox_archive to :"role";
