-- The triggers that capture a table. This is a part of changelog.sql.
--
-- Statement triggers write a statement's rows as packs. They do not fire for a logical subscriber, they miss or mix up
-- the rows of a parent and a child, and under SERIALIZABLE their careful query could make writers conflict. Row
-- triggers capture just those writes, as packs of one. A two-way table, or one with a parent or a child, has only them.
--
-- A setting for each table has an "o" for each statement that has begun, has not ended, and is left to the statement
-- triggers. It starts with "!" once another statement has written the table meanwhile.

-- It is not truly immutable. Saying so has PostgreSQL call it once for a statement, and not once for each row.
create or replace function needs_row_trigger(setting text) returns boolean language plpgsql immutable as $$
begin
    return coalesce(pg_catalog.current_setting(setting, true), '') = ''
           or pg_catalog.current_setting('transaction_isolation') = 'serializable';
end $$;

create or replace function never_called() returns trigger language plpgsql as $$ begin return null; end $$;

-- Its arguments are the table's name in tieout.toml and the Kafka key.
create or replace function note_truncate() returns trigger language plpgsql security definer
set search_path from current set timezone = 'UTC' as $$
begin
    if coalesce(table_named(tg_argv[0]) = tg_relid, true) then
        perform append_message(tg_argv[0], tg_argv[1], ',"kind":"truncate"' || edit_of('{}', false, 't') || ',"keys":[[]],"rows":[null]}');
    end if;
    return null;
end $$;

-- Each table has functions of its own, since SQL that names its columns is planned only once. Each first checks that
-- those names still hold. If they do not, it writes its SQL anew for every statement, which is slower and as right.
create or replace function row_function(spec jsonb) returns text language sql stable
return format($body$
declare
    parts text[];
    edit text := '';
    is_as_set_up boolean := source = %1$s and signature(%1$s, %2$s) = %3$L;
begin
    if (not is_as_set_up or %7$L) and table_named(%4$L) <> source then
        return false;
    end if;
    begin
        if is_as_set_up then
            parts := %6$s || pack_head(%1$s, %2$s);
        else
            execute 'select ' || one_row_sql(source, %2$s, '$1') || ' from (select ($2).*) as n, (select ($3).*) as o'
            into parts using operation, n, o;
            parts := parts || pack_head(source, %2$s);
        end if;
    exception when others then
        return append_uncaptured(%4$L, %5$L);
    end;
    if parts[4] is not null then
        edit := shared_edit(source, %2$s, operation, parts[4]::text[]);
    end if;
    return edit is not null and append_pack(%4$L, %5$L, parts[5] || edit, parts[1], parts[2], parts[3]);
end $body$,
    format('%L::regclass', spec ->> 'oid'), format('%L::jsonb', spec), spec ->> 'signature', spec ->> 'table', spec ->> 'by_key',
    one_row_sql((spec ->> 'oid')::oid::regclass, spec, 'operation'), spec ->> 'is_renamed');

create or replace function by_rows_sql(spec jsonb) returns text language sql stable
return format('(current_setting(''transaction_isolation'') = ''serializable'' '
              'or case when tg_relid = %1$L::regclass then has_relatives(%1$L::regclass) else has_relatives(tg_relid) end)', spec ->> 'oid');

create or replace function begin_function(spec jsonb) returns text language sql stable
return format($body$
begin
    return case when %2$s then null when set_config(%1$L, concat(current_setting(%1$L, true), 'o'), true) = '' then null end;
end $body$, spec ->> 'setting', by_rows_sql(spec));

-- It tries the cheapest way first: for one row, for one pack, and then for any number.
create or replace function statement_function(spec jsonb, operation text) returns text language sql stable
return format($body$
#variable_conflict use_column
declare
    _version bigint;
    _id uuid;
    state text;
    is_as_set_up boolean;
    keys text;
    rows text;
    old_keys text;
begin
    if tg_relid = %1$s and signature(%1$s, %2$s) = %3$L and not %10$L and current_setting(%11$L, true) = 'o' then
        _version := next_version();
        _id := message_id(_version);
        %12$s;
        if found then
            state := set_config(%11$L, '', true);
            return null;
        end if;
    end if;
    state := current_setting(%11$L, true);
    is_as_set_up := tg_relid = %1$s and signature(%1$s, %2$s) = %3$L;
    if coalesce(state, '') = '' and %13$s
       or (not is_as_set_up or %10$L) and table_named(%4$L) <> tg_relid then
        return null;
    end if;
    begin
        if is_as_set_up and starts_with(state, 'o') then
            %7$s into keys, rows, old_keys;
        elsif is_as_set_up and not row_security_active(tg_relid) then
            %8$s into keys, rows, old_keys;
        end if;
    exception when others then
        keys := null;
    end;
    if keys is not null then
        found := append_pack(%4$L, %5$L, pack_head(%1$s, %2$s), keys, rows, old_keys);
    elsif exists (select from %9$s_rows) then
        begin
            if starts_with(state, 'o') is not true and row_security_active(tg_relid) then
                raise insufficient_privilege;  -- or a row that is hidden from us would look deleted
            end if;
            for keys, rows, old_keys in execute packs_sql(tg_relid, %2$s, %6$L, starts_with(state, 'o') is not true) loop
                found := append_pack(%4$L, %5$L, pack_head(tg_relid, %2$s), keys, rows, old_keys);
            end loop;
        exception when others then
            found := append_uncaptured(%4$L, %5$L);
        end;
    end if;
    state := set_config(%11$L, case when right(state, 2) = 'oo'
        then case when keys is not null and starts_with(state, 'o') then '!' else '' end || left(state, -1) else '' end, true);
    return null;
end $body$,
    format('%L::regclass', spec ->> 'oid'), format('%L::jsonb', spec), spec ->> 'signature', spec ->> 'table', spec ->> 'by_key',
    operation, one_pack_sql((spec ->> 'oid')::oid::regclass, spec, operation, false),
    one_pack_sql((spec ->> 'oid')::oid::regclass, spec, operation, true), case operation when 'DELETE' then 'old' else 'new' end,
    spec ->> 'is_renamed', spec ->> 'setting', single_row_sql((spec ->> 'oid')::oid::regclass, spec, operation),
    by_rows_sql(spec));

create or replace function trigger_names(slot text) returns text[] language sql immutable
return array(select slot || '_' || unnest('{insert,update,delete,truncate,begin,inserts,updates,deletes}'::text[]));

-- The tables that have our triggers. A comment on one trigger has the spec, and follows the table through a rename.
-- `storage` changes with whatever alters rows and fires no trigger: a column, a rewrite, a partition, a disabled trigger.
-- It has each column's xmin, since an edit to a two-way field is missed while the column has another name.
-- A table that `is_outdated` is captured rightly, and would be captured faster after `tieout setup`.
create or replace view captured as
select t.tgrelid::regclass as source, note ->> 'table' as table_name, note ->> 'arguments' as arguments,
       note -> 'key' as key, note -> 'kept' as kept, family.*, note -> 'own' as own,
       (note ->> 'by_key')::boolean as by_key,
       case when note ->> 'oid' = t.tgrelid::text then signature(t.tgrelid, note::jsonb) <> note ->> 'signature' else true end
           or (note ->> 'packs')::boolean and exists (select from pg_inherits where t.tgrelid in (inhrelid, inhparent)) as is_outdated
from (select slot, t.tgrelid, obj_description(t.oid, 'pg_trigger')::json as note
      from pipeline join pg_trigger t on t.tgname = slot || '_insert' and t.tgparentid = 0 offset 0) as t, lateral (
    select coalesce(bool_and(own.tgenabled = 'A') and count(*) filter (where part.oid = t.tgrelid)
                        = case when (note ->> 'packs')::boolean then 8 else 4 end, false) as firing,
           md5(string_agg(concat_ws(':', part.oid, part.relfilenode, own.xmin), ',' order by part.oid, own.oid)
               || (select string_agg(concat_ws(':', attname, atttypid, atttypmod, xmin), ',' order by attnum)
                   from pg_attribute where attrelid = t.tgrelid and attnum > 0)) as storage
    from pg_class part
    left join pg_trigger own on own.tgrelid = part.oid and own.tgname::text = any (trigger_names(slot))
    where part.oid = any (array(select t.tgrelid union select relid from pg_partition_tree(t.tgrelid)))
) as family;

-- Drops the functions that no trigger calls any more. Format 2's go with its last trigger, and hstore with them.
create or replace procedure drop_unused() language plpgsql set search_path from current as $$
declare
    routine regprocedure;
    homes oid[] := array(select oid from pg_namespace where nspname = any ((current_schemas(false))[1:2]));
    old_is_used boolean := exists (select from pg_trigger t join pg_proc p on p.oid = tgfoid
                                   where proname = 'capture_truncate' and pronamespace = any (homes))
        or exists (select from pg_depend join pg_proc p on (refclassid, refobjid) = ('pg_proc'::regclass, p.oid)
                   where proname in ('capture', 'capture_shared') and pronamespace = any (homes));
begin
    for routine in select p.oid from pg_proc p where pronamespace = any (homes)
        and (proname ~ '^capture_[0-9a-f]{16}_' or not old_is_used and proname in (
             'capture', 'capture_shared', 'capture_truncate', 'write_message', 'note_edit', 'key_names', 'needs_hstore'))
        and not exists (select from pg_depend where (refclassid, refobjid) = ('pg_proc'::regclass, p.oid))
    loop
        execute format('drop function %s', routine);
    end loop;
    if exists (select from pg_extension where extname = 'hstore' and extnamespace = 'tieout'::regnamespace) then
        begin
            drop extension hstore;
        exception when dependent_objects_still_exist or insufficient_privilege then
            null;  -- another pipeline uses it, or a table does
        end;
    end if;
end $$;

create or replace procedure release_table(source regclass)
language plpgsql set search_path from current set lock_timeout = '500ms' as $$
declare
    name text;
begin
    for name in select tgname from pg_trigger, pipeline where tgrelid = source and tgname::text = any (trigger_names(slot)) loop
        execute format('drop trigger %I on %s', name, source);
    end loop;
    call drop_unused();
end $$;

-- Puts the triggers on a table, under the name that it has in tieout.toml. `kept` lists the only columns to send.
-- In a two-way table, `own` are the columns that this side owns, and `partner` is the pipeline that writes the others.
drop procedure if exists capture_table(regclass, text, text[], text[]), capture_table(regclass, text, text[], text[], text[], text);
create or replace procedure capture_table(
    source regclass, table_name text, key text[], kept text[] default null, own text[] default null, partner text default null,
    by_key boolean default false
) language plpgsql set search_path from current set lock_timeout = '500ms' as $$
declare
    slot text := (select p.slot from pipeline p);
    routine text := format('%I.capture_%s', (current_schemas(false))[2], left(md5(convert_to(table_name, 'UTF8')), 16));
    setting text := 'tieout.s' || left(md5(routine), 12);
    packs boolean := own is null and not exists (select from pg_inherits where source in (inhrelid, inhparent))
                     and (select relkind from pg_class where oid = source) = 'r';
    spec jsonb := jsonb_build_object(
        'table', table_name, 'oid', source::oid, 'key', key, 'kept', kept, 'own', own, 'partner', partner, 'by_key', by_key,
        'packs', packs, 'setting', setting, 'is_renamed', table_named(table_name) is distinct from source,
        'key_numbers', array(select attnum from pg_attribute where attrelid = source and attname = any (key)
                             order by array_position(key, attname::text)),
        'excluded', array(select attnum from pg_attribute where attrelid = source and attnum > 0 and not attisdropped
                          and attname <> all (kept) order by 1));
    traits text := 'language plpgsql security definer set search_path from current ';
    -- Text literals must mean the same whatever the writer's settings. Planning anew would cost more than most writes do.
    pinned text := 'set datestyle = ''ISO, YMD'' set intervalstyle = postgres set timezone = ''UTC'' set extra_float_digits = 3 '
                   'set bytea_output = hex set lc_monetary = ''C'' set jit = off set plan_cache_mode = force_generic_plan';
    trigger record;
begin
    spec := spec || jsonb_build_object('signature', signature(source, spec));
    spec := spec || jsonb_build_object('arguments', md5(spec::text));
    if exists (select from captured c where c.source = capture_table.source and c.arguments = spec ->> 'arguments' and firing) then
        return;  -- nothing to change, so take no lock
    end if;
    execute format('lock table %s in share row exclusive mode', source);
    -- The row function runs in the triggers' WHEN clause, which PostgreSQL evaluates as each row is written. The body
    -- of an AFTER trigger runs only when the statement ends, when another trigger may have changed the row again.
    execute format('create or replace function %1$s_row(source regclass, operation "char", n anyelement, o anyelement) '
                   'returns boolean %2$s as %3$L; grant execute on function %1$s_row to public', routine, traits || pinned, row_function(spec));
    for trigger in
        select operation as name, format('after %s on %s for each row when (%s%s_row(%L, %L, %s)) execute function never_called()',
            operation, source, case when packs then format('needs_row_trigger(%L) and ', setting) end,
            routine, source, left(operation, 1), arguments) as definition, null as operation
        from (values ('insert', 'new.*, null'), ('update', 'new.*, old.*'), ('delete', 'old.*, null')) as t (operation, arguments)
        union all
        select 'truncate', format('after truncate on %s execute function note_truncate(%L, %L)',
                                  source, table_name, case when by_key then lane_of('[]') else 'commits' end), null
        union all
        select 'begin', case when packs then format(
            'before insert or update or delete on %s execute function %s_begin()', source, routine) end, 'begin'
        union all
        select operation || 's', case when packs then format('after %s on %s referencing %s execute function %s_%1$s()',
                                                             operation, source, tables, routine) end, operation
        from (values ('insert', 'new table new_rows'), ('update', 'old table old_rows new table new_rows'),
                     ('delete', 'old table old_rows')) as t (operation, tables)
    loop
        if trigger.definition is null then
            if exists (select from pg_trigger where tgrelid = source and tgname = slot || '_' || trigger.name) then
                execute format('drop trigger %I on %s', slot || '_' || trigger.name, source);
            end if;
            continue;
        elsif trigger.operation is not null then
            execute format('create or replace function %1$s_%2$s() returns trigger %3$s as %4$L; revoke all on function %1$s_%2$s from public',
                           routine, trigger.operation, traits || case when trigger.name = 'begin' then '' else pinned end,
                           case when trigger.name = 'begin' then begin_function(spec)
                                else statement_function(spec, upper(trigger.operation)) end);
        end if;
        execute format('create or replace trigger %I %s', slot || '_' || trigger.name, trigger.definition);
        -- ALWAYS: bulk loads often run with session_replication_role = replica.
        execute format('alter table %s enable always trigger %I', source, slot || '_' || trigger.name);
    end loop;
    execute format('comment on trigger %I on %s is %L', slot || '_insert', source, spec);
    call drop_unused();
end $$;

call drop_unused();
revoke all on routine note_truncate, capture_table, release_table, drop_unused from public;
grant execute on function needs_row_trigger, never_called to public;
