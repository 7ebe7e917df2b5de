"""The other locations of a model's source. Existing rows keep NULL, which marks them as older."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("weightprint_models", sa.Column("aliases", sa.Text))
