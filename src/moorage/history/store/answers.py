"""Answers any question about history from the database."""

from moorage.history.decisions.questions import Answer, PodQuestion, Question, UsageQuestion, WorkloadQuestion
from moorage.history.store.database import Database
from moorage.history.store.reads import read_pods, read_workloads
from moorage.history.store.usage import read_usage


def answer(database: Database, question: Question, *, seconds: int | None = None) -> Answer:
    with database.reading(seconds=seconds) as connection:
        if isinstance(question, WorkloadQuestion):
            return read_workloads(connection, question)
        if isinstance(question, PodQuestion):
            return read_pods(connection, question)
        assert isinstance(question, UsageQuestion)
        return read_usage(connection, question)
