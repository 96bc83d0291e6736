"""Executing a notebook, and its report."""

import sys

# jsonschema imports this if it can. That takes over a second, for a format that notebooks do not use.
sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
