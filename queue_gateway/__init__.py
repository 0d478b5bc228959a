"""An optional server over a warehouse: HTTP, a web console and the Kafka protocol.

It has no public Python interface: `qtab serve` and `qtab mirror` run it.
"""
