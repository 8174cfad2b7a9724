-- Removes the outbox with its events, and tieout.emit and tieout.send. Calls to them fail from then on.
--   psql -1 -v ON_ERROR_STOP=1 -f uninstall_outbox.sql
set local lock_timeout = '500ms';

do $$ begin
    if to_regclass('tieout.outbox') is null then
        return;
    end if;
    if exists (select from tieout.versions where part <> 'outbox') then
        raise exception 'A pipeline still streams the outbox. Remove it first.';
    end if;
    drop function tieout.emit(text, text, text, text, uuid, text), tieout.emit(text, text, text, jsonb, uuid, text),
                  tieout.emit(text, text, text, json, uuid, text), tieout.send;
    drop view tieout.events;
    drop table tieout.outbox, tieout.binary_outbox, tieout.pipelines, tieout.versions;
    drop sequence tieout.outbox_seq;
    drop function tieout.new_id;
    if not exists (select from tieout.outbox_archive) then
        drop table tieout.outbox_archive;
    end if;
    begin
        drop schema tieout;
    exception when dependent_objects_still_exist then
        raise notice 'The schema tieout stays, because it has archived events, or something that is not ours.';
    end;
end $$;
