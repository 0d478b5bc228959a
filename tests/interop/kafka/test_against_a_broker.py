"""Each scenario gets the same answers from the gateway as from Apache Kafka, but for the documented differences."""

import re
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.interop.kafka.clients import ConfluentClient, JavaClient
from tests.interop.kafka.cluster import Cluster, share
from tests.interop.kafka.differences import DIFFERENCES
from tests.interop.kafka.scenarios import SCENARIOS
from tests.support.kafka import on_kafka
from tests.support.reference_process import ReferenceProcess

RUNS = [
    (name, client)
    for name, scenario in SCENARIOS.items()
    for client in getattr(scenario, "clients", ("java", "confluent"))
]


@pytest.fixture(scope="module")
def clients(broker, gateway, java_with_kafka):
    """Of each kind, one for the broker and one for the gateway."""
    addresses = broker.address, gateway.kafka_address
    confluent = [ConfluentClient(address) for address in addresses]
    # A new broker has no coordinator until it is asked for one, and that can crash confluent's AdminClient.
    with closing(Cluster(confluent[0], "first-group")) as cluster:
        cluster.create()
        share(1, cluster.member())
    with closing(ReferenceProcess([*java_with_kafka, Path(__file__).with_name("JavaClient.java")])) as jvm:
        yield {"java": [JavaClient(jvm, address) for address in addresses], "confluent": confluent}


def answers_of(scenario, client, name):
    with closing(Cluster(client, name)) as cluster:
        answers = [(question, cluster.plain(answer)) for question, answer in scenario(cluster)]
    assert 0 < len(answers) == len(dict(answers))
    return dict(answers)


@on_kafka
@pytest.mark.timeout(300, method="thread")  # a signal would not end a call that hangs in librdkafka
@pytest.mark.parametrize(("scenario", "client"), RUNS)
def test_the_gateway_answers_as_a_broker_does(clients, scenario, client):
    name = f"{client}-{scenario}".replace("_", "-")
    broker, gateway = (answers_of(SCENARIOS[scenario], one, name) for one in clients[client])

    assert list(gateway) == list(broker)
    found = {one: (broker[one], gateway[one]) for one in broker if broker[one] != gateway[one]}
    assert found == {
        one.question: (one.broker, one.gateway)
        for row in DIFFERENCES.values()
        for one in row
        if one.scenario == scenario and one.client in (client, None)
    }


def docs_section(title):
    page = (Path(__file__).parents[3] / "docs/kafka.md").read_text()
    return page.partition(f"# {title}\n")[2].partition("\n#")[0]


def requests_in(title):
    """Those that the tables of a section name in their first column."""
    cells = re.findall(r"^\| (.+?) \|", docs_section(title), re.MULTILINE)[1:]
    return {name for cell in cells for name in cell.split(", ")}


@on_kafka
def test_each_request_of_a_broker_is_served_or_named_in_the_docs(broker, gateway, java_with_kafka):
    def offered_by(address):
        tool = ["org.apache.kafka.tools.BrokerApiVersionsCommand", "--bootstrap-server", address]
        listing = subprocess.check_output([*java_with_kafka, *tool], text=True, timeout=120)
        return set(re.findall(r"(\w+)\(\d+\): \d", listing))

    served = offered_by(gateway.kafka_address)

    assert requests_in("Protocol") == served
    assert requests_in("Requests that are not served") == offered_by(broker.address) - served


def test_the_docs_have_a_row_for_each_difference_and_no_other():
    section = docs_section("Differences from a broker")
    _, *rows = re.findall(r"^\| (.+?) \|", section, re.MULTILINE)

    assert rows == list(DIFFERENCES)
    assert all(DIFFERENCES.values())
    assert {one.scenario for row in DIFFERENCES.values() for one in row} <= set(SCENARIOS)
