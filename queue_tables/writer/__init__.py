"""`TableWriter`, through which all rows enter a table, and the exactly-once writes that are built on it."""
