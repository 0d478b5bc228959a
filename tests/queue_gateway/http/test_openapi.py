"""schemathesis makes requests from the OpenAPI document, valid and not, and holds the answers against it."""

from datetime import datetime

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from queue_gateway.http._app import ROUTES
from queue_tables import Catalog
from tests.support.gateway import Gateway

pytestmark = pytest.mark.xdist_group("openapi")

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
# A stream of events never ends, so there is no answer to hold against the document.
OPERATIONS = {
    route.handler.__name__: route
    for route in ROUTES
    if route.is_ours and route.media_type != "text/event-stream"
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    catalog = Catalog(tmp_path_factory.mktemp("warehouse"))
    columns = {"id": int, "day": str, "at": datetime}
    for name, layout in {
        "orders": {"partition_by": "day", "event_time": "at"},
        "users": {"primary_key": "id"},
    }.items():
        table = catalog.create_table(name, columns, **layout)
        table.write({"id": 1, "day": "mon", "at": datetime.now().astimezone()})
        table.reset_consumer("billing", "earliest")
        table.create_tag("first")
    with Gateway(catalog.location, "--token", "writer") as running:
        yield running


@pytest.fixture(scope="module")
def document(gateway):
    return schemathesis.openapi.from_url(f"{gateway.url}/openapi.json")


def test_the_document_is_valid_openapi(document):
    document.validate()

    assert sum(map(len, document.raw_schema["paths"].values())) == len(OPERATIONS) + 1


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_answers_as_the_document_says(gateway, document, name):
    route = OPERATIONS[name]
    operation = document[route.path][route.method]
    has_input = bool(route.query or route.takes or route.raw_bodies)
    modes = list(schemathesis.GenerationMode) if has_input else [schemathesis.GenerationMode.POSITIVE]
    tables = [None] if name == "drop_table" or "{name}" not in route.path else ["orders", "users", None]

    @settings(
        max_examples=25 if has_input else 6,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]), st.sampled_from(tables)
    )
    def check(case, table):
        if table:
            case.path_parameters["name"] = table
        elif name == "drop_table":
            case.path_parameters["name"] += "-other"
        if "timeout" in (case.query or {}):
            case.query["timeout"] = 0
        case.call_and_validate(headers={"Authorization": "Bearer writer"}, checks=CHECKS, timeout=60)

    check()
    assert "Warning" not in gateway.log
