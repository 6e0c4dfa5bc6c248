"""Parses JSON, and says where the text is at fault."""

import json
import re
import sys
from typing import Any

from opweld.errors import Refused
from opweld.transforms.serialization import schema

_TOKENS = re.compile(rb'"(?:[^"\\]|\\.)*+"|[\[\]{}]|[0-9]+')


def parse(text: str | bytes) -> Any:
    """Raises `Refused`, with the line and column or else the byte offset of the fault."""
    # Given bytes, the parser skips the byte order mark that some editors add.
    content = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise Refused(f"line {error.lineno}, column {error.colno} is not JSON: {problem}") from None
    except UnicodeDecodeError as error:
        offset = len(content) - len(error.object) + error.start  # It may not count that mark.
        raise Refused(f"the byte at offset {offset} is not text; save it as UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise Refused(_first_excess(content) or str(error)) from None


def _first_excess(content: bytes) -> str | None:
    """The parser gives no position when it runs into one of Python's own limits."""
    depth = 0
    for token in _TOKENS.finditer(content):
        depth += (token[0] in b"[{") - (token[0] in b"]}")
        if depth > schema.MAX_NESTING:
            return f"it is nested more than {schema.MAX_NESTING} deep at offset {token.start()}"
        if token[0].isdigit() and 0 < sys.get_int_max_str_digits() < len(token[0]):
            return f"the number at offset {token.start()} has too many digits"
    return None
