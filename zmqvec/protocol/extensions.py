"""The msgpack extension codes (section 2 of the protocol)."""

import struct

ARRAY = 1
FRAMED_ARRAY = 2
SCALAR = 3
TUPLE = 4
BIG_INT = 5
OBJECT_ARRAY = 6
GRAPH = 7
SPACE = 8
GENERATOR = 9
PICKLE = 100

MAX_INT_BYTES = 1024
FRAME_REFERENCE = struct.Struct("<IB")  # The frame's index and codec.
FRAME_MIN_BYTES = 16 * 1024  # Smaller arrays are cheaper to copy into the header.
