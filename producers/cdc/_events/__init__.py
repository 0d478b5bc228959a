"""Change events in Debezium's, Canal's and Maxwell's formats, from files and topics."""
