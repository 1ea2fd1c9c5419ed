"""The database's tables, as the migrations that make them. Add a step for a change; never edit a released one."""

from sqlite_utils import Database, Migrations

from tunegen.winners.database import APPLICATION_ID

migrations = Migrations("tunegen")


@migrations()
def version_1(db: Database) -> None:
    key = "op TEXT NOT NULL, problem TEXT NOT NULL, gpu TEXT NOT NULL, arch TEXT NOT NULL, sms INTEGER NOT NULL"
    kernel = "template TEXT NOT NULL, config TEXT NOT NULL"
    provenance = "code_hash TEXT, nvrtc TEXT, driver TEXT"
    # Without rowids, a problem's rows lie together, and no row has an identity that a merge would have to change.
    # Keys are the leading columns, in order: otherwise SQLite 3.40's integrity check reports NULLs that are not there.
    db.execute(f"""CREATE TABLE winners (
    {key},
    {kernel},
    time_us REAL NOT NULL, chained_us REAL NOT NULL, spaced_us REAL NOT NULL, default_us REAL, floor_us REAL,
    {provenance}, measured_at TEXT NOT NULL,
    PRIMARY KEY (op, problem, gpu, arch, sms)
) WITHOUT ROWID""")
    db.execute(f"""CREATE TABLE trials (
    {key},
    run TEXT NOT NULL, number INTEGER NOT NULL, measured_at TEXT NOT NULL,
    {kernel},
    status TEXT NOT NULL, reason TEXT, time_us REAL, chained_us REAL, spaced_us REAL,
    {provenance},
    PRIMARY KEY (op, problem, gpu, arch, sms, run, number, measured_at, template, config)
) WITHOUT ROWID""")
    db.execute(f"""CREATE TABLE benchmarks (
    {key},
    name TEXT NOT NULL, measured_at TEXT NOT NULL, chained_us REAL NOT NULL, spaced_us REAL NOT NULL,
    PRIMARY KEY (op, problem, gpu, arch, sms, name, measured_at, chained_us, spaced_us)
) WITHOUT ROWID""")
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute("PRAGMA user_version = 1")


@migrations()
def version_2(db: Database) -> None:
    db.execute("ALTER TABLE winners ADD COLUMN binary_hash TEXT")
    db.execute("PRAGMA user_version = 2")
