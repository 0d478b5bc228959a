"""A Kafka URL, as change events and mirrors take it."""

import re
import ssl

from producers._address import PASSWORD_VARIABLE, Address
from queue_tables import InvalidArgumentError

_URL_FORM = "kafka://HOST:PORT/TOPIC"
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_PARAMETERS = ("security_protocol", "sasl_mechanism", "ssl_cafile")
_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


class Cluster:
    """A cluster and topic, from `kafka://user@host:port,host:port/topic?...`, with `settings` for aiokafka."""

    def __init__(self, url: str) -> None:
        self.address = address = Address.parse(url, _URL_FORM)
        self.servers, self.topic = address.hosts, address.name
        if address.parameters.keys() - _PARAMETERS or not address.hosts or not _TOPIC.fullmatch(self.topic):
            raise InvalidArgumentError(
                f"A URL like {_URL_FORM} names brokers and a topic, and may set only {', '.join(_PARAMETERS)}."
            )
        protocol = self._choice("security_protocol", "SASL_SSL" if address.user else "PLAINTEXT", _PROTOCOLS)
        if protocol.startswith("SASL") and not (address.user and address.password):
            raise InvalidArgumentError(
                f"{protocol} needs a user in the URL, and a password in {PASSWORD_VARIABLE}."
            )
        self.settings = {
            "bootstrap_servers": self.servers.split(","),
            "security_protocol": protocol,
            "ssl_context": self._ssl_context(protocol),
            "sasl_mechanism": self._choice("sasl_mechanism", "PLAIN", _MECHANISMS),
            "sasl_plain_username": address.user,
            "sasl_plain_password": address.password,
        }

    def _choice(self, name: str, default: str, choices: tuple[str, ...]) -> str:
        if (chosen := self.address.parameters.get(name, default).upper()) not in choices:
            raise InvalidArgumentError(f"The URL's {name} must be one of {', '.join(choices)}.")
        return chosen

    def _ssl_context(self, protocol: str) -> ssl.SSLContext | None:
        trusted = self.address.parameters.get("ssl_cafile")
        if not protocol.endswith("SSL"):
            if trusted is not None:
                raise InvalidArgumentError("The URL's ssl_cafile needs security_protocol=SSL or SASL_SSL.")
            return None
        try:
            return ssl.create_default_context(cafile=trusted)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(
                f"The URL's ssl_cafile must be a certificate in PEM form: {error}"
            ) from None
