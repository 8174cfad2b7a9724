-- pg_dump fails on any table that it may not read. So whoever may read every other table of this database may read
-- ours, and whoever no longer may loses that again: our tables hold copies of rows. Safe to repeat.
--   psql -1 -v ON_ERROR_STOP=1 -v made={} -f grant_dumpers.sql
-- `made` has the OIDs of the replica tables and sequences that have just been created, if there are any.
set local tieout.made = :'made';

do $$
declare
    made oid[] := current_setting('tieout.made');
    ours text := '^tieout($|_(capture|state|cutover)_)';
    dumpers oid[];
    home record;
    item record;
    who oid;
    restore text;
begin
    with theirs as materialized (
        select c.oid, relnamespace, relowner, relrowsecurity, relforcerowsecurity,
               has_table_privilege('public', c.oid, 'select') as is_public
        from pg_class c join pg_namespace n on n.oid = relnamespace
        where relkind in ('r', 'p', 'S') and nspname !~ '^(pg_|information_schema$)' and nspname !~ ours
          and c.oid <> all (made)
          and not exists (select from pg_depend where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e')
    ), able as materialized (
        select r.oid from pg_roles r
        where rolname !~ '^pg_' and not pg_has_role(r.oid, 'pg_read_all_data', 'usage')
          and not exists (
              select from theirs t
              where not (has_table_privilege(r.oid, t.oid, 'select') and has_schema_privilege(r.oid, relnamespace, 'usage'))
                 or relrowsecurity and not rolbypassrls and (relforcerowsecurity or not pg_has_role(r.oid, relowner, 'usage')))
          -- Anyone can dump a database that is empty, or that has only public tables. That earns nobody our rows.
          and (pg_has_role(r.oid, 'pg_database_owner', 'usage')
               or exists (select from theirs where not is_public or relowner = r.oid))
    )
    -- A member has the right through its group, and so loses it on leaving.
    select coalesce(array_agg(oid), '{}') into dumpers from able
    where not exists (select from able other where other.oid <> able.oid and pg_has_role(able.oid, other.oid, 'usage'));

    for home in select oid, oid::regnamespace as name, nspowner::regrole as owner from pg_namespace
                where nspname ~ ours and pg_has_role(nspowner, 'usage') loop
        -- The default privileges cover tables that are made later, and are our record of who was given what.
        for who in select distinct grantee from pg_default_acl, aclexplode(defaclacl)
                   where defaclnamespace = home.oid and defaclrole = home.owner and grantee <> all (dumpers || 0::oid) loop
            execute format('alter default privileges for role %1$s in schema %2$s revoke select on tables from %3$s;'
                           'alter default privileges for role %1$s in schema %2$s revoke select on sequences from %3$s',
                           home.owner, home.name, who::regrole);
            -- A role that deletes from our tables runs the pipeline, and reads them for that reason.
            continue when exists (select from pg_class where relnamespace = home.oid and relkind = 'r'
                                  and has_table_privilege(who, oid, 'delete'));
            for item in select oid::regclass as name from pg_class
                        where relnamespace = home.oid and relkind in ('r', 'p', 'v') and pg_has_role(relowner, 'usage') loop
                -- REVOKE takes the rights on single columns too, and an emitter needs its one.
                select string_agg(format('grant select (%I) on %s to %s;', attname, item.name, who::regrole), '')
                into restore from pg_attribute, aclexplode(attacl)
                where attrelid = item.name and not attisdropped and grantee = who and privilege_type = 'SELECT';
                execute format('revoke select on %s from %s; %s', item.name, who::regrole, restore);
            end loop;
        end loop;
        for who in select unnest(dumpers) except select home.owner::oid
                   except select grantee from pg_default_acl, aclexplode(defaclacl)
                          where defaclnamespace = home.oid and defaclrole = home.owner loop
            execute format('alter default privileges for role %1$s in schema %2$s grant select on tables to %3$s;'
                           'alter default privileges for role %1$s in schema %2$s grant select on sequences to %3$s',
                           home.owner, home.name, who::regrole);
        end loop;
    end loop;

    for item in
        select 'usage on schema ' || oid::regnamespace as what, dumper from pg_namespace, unnest(dumpers) as dumper
        where (nspname ~ ours or oid in (select relnamespace from pg_class c where c.oid = any (made)))
          and pg_has_role(nspowner, 'usage') and not has_schema_privilege(dumper, oid, 'usage')
        union all
        select format('select on %I.%I', nspname, relname), dumper
        from pg_class c join pg_namespace n on n.oid = relnamespace, unnest(dumpers) as dumper
        where (nspname ~ ours or c.oid = any (made)) and relkind in ('r', 'p', 'S') and pg_has_role(relowner, 'usage')
          and has_schema_privilege(n.oid, 'usage') and not has_table_privilege(dumper, c.oid, 'select')
    loop
        execute format('grant %s to %s', item.what, item.dumper::regrole);
    end loop;
end $$;
