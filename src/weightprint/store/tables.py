"""The catalogue's tables. A change here needs a migration and a new `SCHEMA`.

The names have a prefix so that the catalogue can share a database, even with Prefect.

Each row has a checksum of the columns that its table lists as `checked`; see `rows`. A lost row
shows in the count that its owner keeps. A count needs no checksum: damaged, it no longer agrees.
"""

import sqlalchemy as sa

FIRST_SCHEMA = "0001"
SCHEMA = "0005"
"""The newest migration."""

metadata = sa.MetaData(
    naming_convention={
        "pk": "%(table_name)s_pk",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
        "uq": "%(table_name)s_%(column_0_name)s_uq",
        "ix": "%(table_name)s_%(column_0_name)s_ix",
    }
)


def _checksum() -> sa.Column[str]:
    return sa.Column("checksum", sa.Text, nullable=False, server_default="")


def _count(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.Integer, nullable=False, server_default="0")


schema = sa.Table(
    "weightprint_schema", metadata, sa.Column("version_num", sa.Text, primary_key=True)
)

models = sa.Table(
    "weightprint_models",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("options", sa.Text, nullable=False),
    # The source's other locations. NULL marks a source as it was before revision 0003.
    sa.Column("aliases", sa.Text),
    _count("version_count"),
    _count("declaration_count"),
    _checksum(),
    info={"checked": ("name", "source", "options", "aliases")},
)

versions = sa.Table(
    "weightprint_versions",
    metadata,
    sa.Column("key", sa.Integer, primary_key=True),
    sa.Column("name", sa.ForeignKey(models.c.name, ondelete="CASCADE"), nullable=False),
    sa.Column("number", sa.Integer, nullable=False),
    sa.Column("current", sa.Boolean, nullable=False),
    sa.Column("manifest", sa.Text, nullable=False),
    sa.Column("summary", sa.Text, nullable=False),
    # The LINEAGE_VERSION that found all its relatives; 0 until that has finished.
    sa.Column("lineage_version", sa.Integer, nullable=False),
    _count("pair_count"),
    _checksum(),
    sa.UniqueConstraint("name", "number"),
    info={
        "checked": ("key", "name", "number", "current", "manifest", "summary", "lineage_version"),
    },
    # A run that overlaps with `remove` must never meet its key again on another model.
    sqlite_autoincrement=True,
)

# In SQLite the column can hold any number, and Python reads all but 0 as true.
IS_CURRENT = versions.c.current != sa.false()

# Of current versions only.
signatures = sa.Table(
    "weightprint_signatures",
    metadata,
    sa.Column("version", sa.ForeignKey(versions.c.key, ondelete="CASCADE"), primary_key=True),
    sa.Column("lineage_version", sa.Integer, nullable=False),
    sa.Column("signature", sa.LargeBinary, nullable=False),
    _checksum(),
    info={"checked": ("version", "lineage_version", "signature")},
)

# Between current versions only. `a` is the version whose model's name sorts first.
pairs = sa.Table(
    "weightprint_pairs",
    metadata,
    sa.Column("a", sa.ForeignKey(versions.c.key, ondelete="CASCADE"), primary_key=True),
    sa.Column("b", sa.ForeignKey(versions.c.key, ondelete="CASCADE"), primary_key=True, index=True),
    sa.Column("lineage_version", sa.Integer, nullable=False),
    sa.Column("pair", sa.Text, nullable=False),
    _checksum(),
    info={"checked": ("a", "b", "lineage_version", "pair")},
)

# Why a folder of fingerprint files is kept: a version needs some of them, or a run is filling it.
# A row with neither marks the folder for the next sweep.
holds = sa.Table(
    "weightprint_holds",
    metadata,
    sa.Column("key", sa.Integer, primary_key=True),
    sa.Column("folder", sa.Text, nullable=False, index=True),
    sa.Column("version", sa.ForeignKey(versions.c.key, ondelete="SET NULL"), index=True),
    sa.Column("files", sa.JSON, nullable=False),
    sa.Column("run", sa.Text, index=True),
    sa.Column("since", sa.Float, nullable=False),
    _checksum(),
    info={"checked": ("folder", "files")},
)

# What a user said of a model's origin. It outlives the model's versions. No parents means a root.
declarations = sa.Table(
    "weightprint_declarations",
    metadata,
    sa.Column("name", sa.ForeignKey(models.c.name, ondelete="CASCADE"), primary_key=True),
    sa.Column("parents", sa.Text, nullable=False),
    _checksum(),
    info={"checked": ("name", "parents")},
)

# What `explain` found from one version to another. Each pair has a row for either order.
explanations = sa.Table(
    "weightprint_explanations",
    metadata,
    sa.Column("a", sa.ForeignKey(versions.c.key, ondelete="CASCADE"), primary_key=True),
    sa.Column("b", sa.ForeignKey(versions.c.key, ondelete="CASCADE"), primary_key=True, index=True),
    sa.Column("explanation", sa.Text, nullable=False),
    _checksum(),
    info={"checked": ("a", "b", "explanation")},
)
