"""TensorBoard's event files: protobuf `Event` messages, each framed as a TFRecord.

They are encoded here because tensorboardX imports protobuf, and boto3 and Google's cloud client
where those are installed, and calls fsync after every row.
"""

import ctypes
import struct
import time
from collections.abc import Mapping

# The field numbers of event.proto and summary.proto.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY, _SESSION_LOG = 1, 2, 3, 5, 7
_VALUE, _TAG, _SIMPLE_VALUE, _STATUS, _START = 1, 1, 2, 1, 1
# Protobuf's wire types.
_VARINT, _DOUBLE, _BYTES, _FLOAT = 0, 1, 2, 5


def header(first_step: int) -> bytes:
    """The start of a file. TensorBoard drops what earlier files logged from `first_step` on."""
    restart = _nested(_SESSION_LOG, _field(_STATUS, _VARINT, _varint(_START)))
    return _event(0, _nested(_FILE_VERSION, b"brain.Event:2")) + _event(first_step, restart)


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    summary = b""
    for name, value in values.items():
        # Unlike struct, ctypes rounds a number that is too large for float32 to infinity.
        number = _field(_SIMPLE_VALUE, _FLOAT, bytes(ctypes.c_float(value)))
        summary += _nested(_VALUE, _nested(_TAG, name.encode()) + number)
    return _event(step, _nested(_SUMMARY, summary))


def _event(step: int, contents: bytes) -> bytes:
    wall_time = _field(_WALL_TIME, _DOUBLE, struct.pack("<d", time.time()))
    message = wall_time + _field(_STEP, _VARINT, _varint(step)) + contents
    length = struct.pack("<Q", len(message))
    return length + _checksum(length) + message + _checksum(message)


def _field(number: int, wire_type: int, data: bytes) -> bytes:
    return bytes([number << 3 | wire_type]) + data


def _nested(number: int, data: bytes) -> bytes:
    return _field(number, _BYTES, _varint(len(data)) + data)


def _varint(number: int) -> bytes:
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TFRecord specifies."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
