"""Which storage options hold a credential."""

import re

_SECRET_OPTION = re.compile("key|secret|token|pass|credential|auth|sas|connection_string", re.IGNORECASE)


def is_secret_option(name: str) -> bool:
    """Whether an option's name suggests a credential. SFTP's `auth_timeout` is only a number of seconds."""
    return bool(_SECRET_OPTION.search(name)) and not name.endswith("timeout")
