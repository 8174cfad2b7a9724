-- Fails if a publication would take in our tables. Run it first. It changes nothing.
--   psql -1 -v ON_ERROR_STOP=1 -v filtered={dbz_publication} -f check_publications.sql
-- `filtered` names the publications whose readers all skip tables that they do not know.
set local tieout.filtered = :'filtered';

do $$
declare
    name text := (select min(pubname::text) from pg_publication
                  where puballtables and pubname <> all (current_setting('tieout.filtered')::text[]));
begin
    if name is not null then
        raise exception 'The publication % is FOR ALL TABLES, and its subscribers would stop at tieout''s tables.', name
        using hint = 'Make it anew FOR TABLE or FOR TABLES IN SCHEMA, or name it in filtered_publications.';
    end if;
end $$;
