"""The component that answers Queries."""

from moorage.api.meta import GROUP
from moorage.api.v1alpha1.queries import QUERIES, QUERY_DEFINITION
from moorage.queries.controller import QueryController
from moorage.runtime.component import Component, Rule


class QueriesComponent(Component):
    name = "queries"
    kinds = (QUERY_DEFINITION,)
    writes = (
        Rule(GROUP, (QUERIES.plural,), ("get", "list", "watch", "delete")),
        Rule(GROUP, (f"{QUERIES.plural}/status",), ("update",)),
    )
    for_editors = (QUERIES,)

    async def lead(self) -> None:
        await QueryController(self.runtime).run()


COMPONENT = QueriesComponent
