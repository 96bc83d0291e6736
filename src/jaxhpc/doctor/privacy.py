"""Takes secrets out of a report, so that it can be sent to a help desk."""

import os
import re
from typing import Any

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|_KEY$|_JWT$", re.IGNORECASE)
_HIDDEN = "***"


def without_secrets(value: Any) -> Any:
    secrets = [text for name, text in os.environ.items() if _SECRET_NAME.search(name) and len(text) >= 6]
    # A proxy's password may hold any character, even '@' and '/', and its URL may have no scheme.
    proxies = [text for name, text in os.environ.items() if name.lower().endswith("_proxy") and "@" in text]
    secrets += [re.sub(r"^\w+://", "", text).rpartition("@")[0] for text in proxies]
    return _scrub(value, sorted(filter(None, secrets), key=len, reverse=True))


def _scrub(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {
            key: _HIDDEN if _SECRET_NAME.search(key) else _scrub(item, secrets) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_scrub(item, secrets) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    for secret in secrets:
        text = text.replace(secret, _HIDDEN)
    text = re.sub(r"(?<=://)[^\s/]*@", f"{_HIDDEN}@", text)
    return re.sub(r"(?i)(token|secret|password|key)=[^\s&]+", rf"\1={_HIDDEN}", text)
