"""One file for each revision. One that was released is never edited."""
