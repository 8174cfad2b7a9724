"""Values that no replica can hold.

A byte that has no UTF-8 form travels as a NUL and then `xe9`. PostgreSQL's text never has a NUL, so that is taken for
no real value, and every version of tieout refuses to write it.
"""

import codecs
import re

from tieout.model.errors import BadMessage

MARKING = "tieout.mark"  # for the `errors` of `bytes.decode`
_MARK = re.compile(r"\x00(x[89a-f][0-9a-f])")


def _mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return f"\0x{error.object[error.start]:02x}", error.start + 1


codecs.register_error(MARKING, _mark)


def spelled(text: str) -> str:
    """As one would type it between E' and '."""
    return _MARK.sub(r"\\\1", text).replace("\0", "\\0")


def in_json(text: str) -> str:
    return text.replace("\0", "\\u0000")


def foreign_byte(byte: str = "a byte") -> str:
    return f"holds {byte} that has no UTF8 form"


def cause(text: str) -> str:
    """Of a text that has a NUL."""
    found = _MARK.search(text)
    return foreign_byte(f"a byte, 0{found[1]},") if found else "holds a NUL character, which PostgreSQL cannot store"


def refusal(part: str, text: str) -> BadMessage:
    """For a change whose key or column has a NUL."""
    return BadMessage(f"The {part} {cause(text)}. Mend or delete the row in the source, and then discard this")
