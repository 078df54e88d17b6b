"""The LIQUID API, through which Limes makes commitments, and the `sync` that reads them back from it."""
