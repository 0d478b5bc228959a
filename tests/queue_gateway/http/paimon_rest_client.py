"""Runs in pypaimon's environment: prints what its REST catalog finds at a URL."""

import json
import sys

from pypaimon import CatalogFactory


def connect(token):
    options = {
        "metastore": "rest",
        "uri": sys.argv[1],
        "warehouse": "any",
        "token.provider": "bear",
        "token": token,
    }
    return CatalogFactory.create(options)


def ids_in(table):
    builder = table.new_read_builder()
    return sorted(builder.new_read().to_arrow(builder.new_scan().plan().splits())["id"].to_pylist())


def failure(action, *arguments):
    try:
        action(*arguments)
    except Exception as error:  # noqa: BLE001
        return type(error).__name__


catalog = connect("reader")
first_page = catalog.list_tables_paged("shop", 2)
found = {
    "databases": catalog.list_databases(),
    "database": catalog.get_database("shop").name,
    "tables": catalog.list_tables("shop"),
    "pages": [first_page.elements, catalog.list_tables_paged("shop", 2, first_page.next_page_token).elements],
    "like": catalog.list_tables_paged("shop", table_name_pattern="ord%").elements,
    "ids": {name: ids_in(catalog.get_table(f"shop.{name}")) for name in catalog.list_tables("shop")},
    "tags": catalog.list_tags_paged("shop.orders").elements,
    "tagged": catalog.get_tag("shop.orders", "first").snapshot.id,
    "partitions": [one.spec for one in catalog.list_partitions_paged("shop.orders").elements],
    "failures": [
        failure(catalog.get_table, "shop.missing"),
        failure(catalog.list_tables, "missing"),
        failure(connect("writer").drop_table, "shop.orders"),
        failure(connect, "wrong"),
    ],
}
print(json.dumps(found))
