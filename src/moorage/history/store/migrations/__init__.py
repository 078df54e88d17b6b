"""Alembic's folder. To change `schema`, add a file to `versions`, and name it in `database.REVISION`."""
