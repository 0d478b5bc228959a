"""The public interface, read from the code. Each face gives a reference page, and facts that must stay true."""

from scripts.interface import cli, http, python, spark, table_options

FACES = {"python": python, "cli": cli, "http": http, "spark": spark, "options": table_options}
