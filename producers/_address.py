"""A source's URL, taken apart.

Invariant: the password leaves this object only for a driver. No message repeats the URL as it was given.
"""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote

from queue_tables import InvalidArgumentError

PASSWORD_VARIABLE = "QTAB_SOURCE_PASSWORD"

# The password runs to the last @, so that one pasted without escapes is not taken for a host.
_URL = re.compile(
    r"(?P<scheme>[a-z+]+)://(?:(?P<user>[^:/?]*)(?::(?P<password>.*))?@)?"
    r"(?P<hosts>(?:(?:[\w.%-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?,?)*+)/(?P<name>[^/?@]+)(?:\?(?P<query>[^@]*))?",
    re.IGNORECASE | re.DOTALL,
)
_STRAY = re.compile(r"(?i)[&;?, ]\w*password=")


@dataclass(frozen=True)
class Address:
    """The parts of a source's URL.

    `name` is the database or the topic. `hosts` is as written: `host:port`, or several with commas.
    """

    scheme: str
    hosts: str
    name: str
    user: str | None
    password: str | None = field(repr=False)
    parameters: dict[str, str] = field(repr=False)

    @classmethod
    def parse(cls, url: str, example: str) -> "Address":
        match = _URL.fullmatch(url.strip()) if isinstance(url, str) else None
        parameters = dict(parse_qsl(match["query"] or "")) if match else {}
        # After a wrong separator, a password would be shown as part of a name or another parameter.
        if match is None or any(_STRAY.search(part) for part in (match["name"], *parameters.values())):
            raise InvalidArgumentError(
                f"The source's URL cannot be read. Write it like {example}, with the password in the variable "
                f"{PASSWORD_VARIABLE} or after the user and a colon."
            )
        in_query = parameters.pop("password", None)
        password = unquote(match["password"] or "") or in_query or os.environ.get(PASSWORD_VARIABLE)
        user = unquote(match["user"] or "") or None
        return cls(
            match["scheme"].lower(), match["hosts"], unquote(match["name"]), user, password, parameters
        )

    def __str__(self) -> str:
        return f"{self.scheme}://{self.hosts}/{self.name}"

    def without_secrets(self, error: BaseException) -> str:
        """A driver's message on one line."""
        text = str(error) or type(error).__name__
        secrets = [
            value for key, value in self.parameters.items() if re.search("(?i)password|secret|token", key)
        ]
        for secret in filter(None, [self.password, *secrets]):
            text = text.replace(secret, "***").replace(quote(secret, safe=""), "***")
        return " ".join(text.split())[:400].rstrip(".")
