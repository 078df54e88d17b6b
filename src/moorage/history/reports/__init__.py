"""Answers questions about history for whoever asks by a Query."""
