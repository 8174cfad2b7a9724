"""PostgreSQL's geometric types as it prints them, and other geometries as the hex EWKB that PostGIS reads."""

import struct
from operator import index
from typing import Any

from tieout.pg.literals import binary, double

_HAS_SRID = 0x20000000


def point(value: dict[str, Any]) -> str:
    return f"({double(value['x'])},{double(value['y'])})"


def line(value: dict[str, Any]) -> str:
    return "{" + ",".join(double(value[name]) for name in "abc") + "}"


def circle(value: dict[str, Any]) -> str:
    return f"<{point(value['center'])},{double(value['radius'])}>"


def geometry(value: dict[str, Any]) -> str:
    wkb, extensions = binary(value["wkb"]), value.get("extensions") or {}
    order = "<" if wkb[0] else ">"
    if shape := extensions.get("type"):
        return _native(shape, extensions.get("closed") == "true", order, wkb)
    (kind,) = struct.unpack_from(f"{order}I", wkb, 1)
    if value.get("srid") and not kind & _HAS_SRID:
        wkb = wkb[:1] + struct.pack(f"{order}II", kind | _HAS_SRID, index(value["srid"])) + wkb[5:]
    return wkb.hex().upper()


def _native(shape: str, closed: bool, order: str, wkb: bytes) -> str:
    """A box or polygon comes as one closed ring, and a segment or path as a line string."""
    coordinates = wkb[13 if shape in ("box", "polygon") else 9 :]
    points = [point({"x": x, "y": y}) for x, y in struct.iter_unpack(f"{order}dd", coordinates)]
    if shape == "box":
        return f"{points[0]},{points[2]}"
    if shape == "polygon":
        return f"({','.join(points[:-1] or points)})"
    if shape not in ("lseg", "path"):
        raise ValueError("it is an unknown kind of geometry")
    return f"({','.join(points)})" if closed else f"[{','.join(points)}]"
