"""Alembic runs this, inside the transaction that `Database.migrate` has begun."""

from alembic import context

from moorage.history.store.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
