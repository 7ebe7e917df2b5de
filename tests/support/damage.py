"""Damage to a store's files and rows, made behind the product's back."""

import sqlite3
from contextlib import closing


def flip_a_bit(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    path.write_bytes(content)


def sql(home, statement, *parameters):
    """Run one statement on the catalogue. As in SQLite's own shell, nothing cascades."""
    with closing(sqlite3.connect(home / "catalogue.db")) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def stored(home, pattern="*"):
    return sorted(path for path in (home / "fingerprints").rglob(pattern) if path.is_file())


def damage_a_file(home, random):
    """Flip a bit in any fingerprint file, cut it short or delete it. Returns what was done."""
    path = random.choice(stored(home))
    at = random.randrange(path.stat().st_size)
    match harm := random.choice(["flip", "flip", "cut", "delete"]):
        case "flip":
            flip_a_bit(path, at)
        case "cut":
            path.write_bytes(path.read_bytes()[:at])
        case "delete":
            path.unlink()
    return f"{harm} {path.relative_to(home)} at {at}"


def damage_a_row(home, random):
    """Flip a bit in any cell of the catalogue, cut it short or delete its row."""
    tables = sql(home, "SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY name")
    # A higher schema number is refused as that of a newer release, which it may be.
    table = random.choice([t for (t,) in tables if t.startswith("weight") and "schema" not in t])
    (row,) = random.choice(sql(home, f"SELECT rowid FROM {table} ORDER BY rowid"))
    column = random.choice(sql(home, f"PRAGMA table_info({table})"))[1]
    [(value,)] = sql(home, f'SELECT "{column}" FROM {table} WHERE rowid = ?', row)
    harm = random.choice(["flip", "flip", "flip", "cut", "delete"])
    if harm == "delete" or value is None:
        sql(home, f"DELETE FROM {table} WHERE rowid = ?", row)
        return f"delete row {row} of {table}"
    kind = {str: "TEXT", bytes: "BLOB"}.get(type(value), "INTEGER")
    if kind == "INTEGER":
        value = int(value) ^ 1 << random.choice([0, 0, 1, 2, 20])
    else:
        value = bytearray(value.encode() if kind == "TEXT" else value)
        at = random.randrange(len(value))
        value[at:] = (
            b"" if harm == "cut" else [value[at] ^ 1 << random.randrange(8), *value[at + 1 :]]
        )
    try:
        sql(home, f'UPDATE {table} SET "{column}" = CAST(? AS {kind}) WHERE rowid = ?', value, row)
    except sqlite3.IntegrityError:  # It would be another row's key.
        return damage_a_row(home, random)
    return f"{harm} {table}.{column} in row {row}"
