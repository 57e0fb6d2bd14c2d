"""Blank the device code that is not Hopper's in Transformer Engine's library, so it packs small."""

import argparse
import re
import struct
import subprocess
from typing import BinaryIO

FATBIN_MAGIC = 0xBA55ED50
HOPPER = 90
SYMBOL_BYTES, SYMBOL_INFO_OFFSET, WEAK_FUNCTION = 24, 4, b"\x22"


def readelf(path: str, option: str, pattern: str) -> tuple[str, ...]:
    """The groups of `pattern` in what readelf prints."""
    match = re.search(pattern, subprocess.check_output(["readelf", "-W", option, path], text=True))
    if match is None:
        raise ValueError(f"readelf {option} {path} shows nothing like {pattern!r}")
    return match.groups()


def blank_other_architectures(file: BinaryIO, position: int, stop: int) -> None:
    while position < stop:
        file.seek(position)
        magic, _, header, length = struct.unpack("<IHHQ", file.read(16))
        if magic != FATBIN_MAGIC:
            position += 8
            continue
        entry, position = position + header, position + header + length
        while entry < position:
            file.seek(entry)
            header, payload, architecture = struct.unpack("<4xIQ12xI", file.read(32))
            if architecture != HOPPER:
                file.seek(entry + header)
                file.write(bytes(payload))
            entry += header + payload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("output")
    args = parser.parse_args()
    subprocess.run(["strip", "-o", args.output, args.library], check=True)
    start, size = readelf(args.output, "-S", r"\.nv_fatbin\s+PROGBITS\s+\S+\s+(\S+)\s+(\S+)")
    (symbols,) = readelf(args.output, "-S", r"\.dynsym\s+DYNSYM\s+\S+\s+(\S+)")
    (index,) = readelf(args.output, "--dyn-syms", r"(\d+):.*UND cublasLtGroupedMatrixLayoutInit")
    with open(args.output, "r+b") as file:
        blank_other_architectures(file, int(start, 16), int(start, 16) + int(size, 16))
        # cuBLASLt 13.1 lacks this grouped-GEMM function; made weak, it lets the library load.
        file.seek(int(symbols, 16) + SYMBOL_BYTES * int(index) + SYMBOL_INFO_OFFSET)
        file.write(WEAK_FUNCTION)


if __name__ == "__main__":
    main()
