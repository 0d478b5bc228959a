"""An event trigger that takes a table out of the publication in the very statement that makes it unwritable.

The sync's own look at the catalog comes too late for a migration that drops a key and then updates rows, and does
not come at all while the sync is stopped.

Invariant: the trigger fails no statement. It runs as the superuser who made it, so it is always made anew, never
taken over from another owner, and looks up no name outside `pg_catalog`.
"""

from psycopg.sql import SQL, Composed, Identifier, Literal

from producers.cdc._postgres.catalog import HAS_IDENTITY, PRIMARY_INDEX

FIND_GUARD = "SELECT 1 FROM pg_event_trigger WHERE evtname = %s"

# A DROP names no objects here, and can take a key with it. Statements on temporary tables skip the search.
_BODY = SQL(f"""
    DECLARE unwritable regclass;
    BEGIN
        IF tg_tag LIKE 'DROP %' AND tg_tag <> 'DROP TABLE'
            OR EXISTS (SELECT FROM pg_event_trigger_ddl_commands() WHERE schema_name <> 'pg_temp')
        THEN
            FOR unwritable IN
                SELECT DISTINCT r.prrelid FROM pg_class c {PRIMARY_INDEX}
                    CROSS JOIN LATERAL (SELECT c.oid UNION SELECT pg_partition_ancestors(c.oid)) above(oid)
                    JOIN pg_publication_rel r ON r.prrelid = above.oid
                    JOIN pg_publication p ON p.oid = r.prpubid AND p.pubname = {{publication}}
                WHERE c.relkind = 'r' AND (({HAS_IDENTITY}) IS NOT TRUE OR c.relreplident = 'f' AND EXISTS (
                    SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped))
            LOOP
                EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', {{publication}}, unwritable);
            END LOOP;
        END IF;
    EXCEPTION WHEN OTHERS THEN
        RAISE WARNING 'qtab sync could not check the publication %: %', {{publication}}, SQLERRM;
    END
""")
_CREATE = SQL("""
    CREATE SCHEMA IF NOT EXISTS qtab;
    DROP FUNCTION IF EXISTS qtab.{name}();
    CREATE FUNCTION qtab.{name}() RETURNS event_trigger LANGUAGE plpgsql
        SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS {body};
    CREATE EVENT TRIGGER {name} ON ddl_command_end EXECUTE FUNCTION qtab.{name}();
    ALTER EVENT TRIGGER {name} ENABLE ALWAYS
""")


def create_guard(publication: str) -> Composed:
    """The statements that make the trigger and its function, both named as the publication is."""
    body = _BODY.format(publication=Literal(publication)).as_string()
    return _CREATE.format(name=Identifier(publication), body=Literal(body))
