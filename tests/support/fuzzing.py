"""A fuzzer for the file readers and parsers: ``python -m tests.support.fuzzing TARGET N_CASES``.

It runs with a memory limit and a timeout per case, and prints the number of rejected inputs. Each
case must either return, or raise ``ValueError`` or ``MemoryError`` with a message.
"""

import faulthandler
import io
import json
import random
import resource
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import xpcluster as xc
from tests.support.reference import make_photo
from xpcluster.cli.table import parse_k_range

MAX_MEMORY_BYTES, TIMEOUT_SECONDS = 2**33, 60
PHOTO = make_photo(24, 32)
EDGE_CASE_VALUES = [
    None,
    True,
    -1,
    0,
    2**70,
    1e308,
    1e-320,
    -1e308,
    "",
    "x",
    [],
    [[]],
    {},
    [1, 2],
    3,
    10**9 + 1,
]
EDGE_CASE_CELLS = [
    "",
    " ",
    "1e999",
    "-",
    "1,5",
    "1.234",
    '"',
    '""',
    "(1)",
    "٣",
    "1_0",
    "NaN",
    "inf",
    "\0",
    "\r",
]
EDGE_CASE_CELLS += [
    "=1",
    "9" * 400,
    ";",
    "\t",
    "\n",
    "1 000",
    "%",
    "²",
    "\ufeff",
    "Total",
    "2020",
    "é",
    "0x1",
]


def corrupt_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        offset = rng.randrange(min(len(content), rng.choice([64, 256, 10**9])))
        content[offset : offset + rng.choice([1, 1, 1, 4])] = rng.choice(
            [b"\xff", b"\0", rng.randbytes(1), b"\x7f\xff\xff\xff"]
        )
    return content[: rng.choice([len(content)] * 3 + [rng.randrange(len(content))])]


def generate_image_cases(directory, rng):
    valid_contents = []
    for image_format in "PNG", "JPEG", "GIF", "BMP", "WEBP":
        Image.fromarray(PHOTO).save(file := io.BytesIO(), image_format)
        valid_contents.append(file.getvalue())
    for options in {}, {"tile": (16, 16), "compression": "zlib"}, {"compression": "lzw"}:
        tifffile.imwrite(file := io.BytesIO(), PHOTO, **options)
        valid_contents.append(file.getvalue())
    np.save(file := io.BytesIO(), PHOTO)
    valid_contents.append(file.getvalue())
    path = directory / "image"

    def read_pixels(lazy):
        pixels = xc.read_image(path, lazy=lazy).pixels
        np.asarray(pixels[(slice(9),) * pixels.ndim])

    while True:
        path.write_bytes(corrupt_bytes(rng.choice(valid_contents), rng))
        yield lambda: read_pixels(rng.random() < 0.3)


def mutate_json(value, rng):
    """Return a copy of `value` with one random node removed or replaced by an edge-case value."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(EDGE_CASE_VALUES)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = mutate_json(copy[key], rng)
    if rng.random() < 0.1:
        del copy[key]
    return copy


def generate_model_cases(directory, rng):
    valid_contents = [
        path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("models/*.json"))
    ]
    path = directory / "model.json"
    while True:
        valid_content = rng.choice(valid_contents)
        mutated = json.dumps(mutate_json(json.loads(valid_content), rng)).encode()
        path.write_bytes(mutated if rng.random() < 0.8 else corrupt_bytes(valid_content, rng))
        with xc.config(kernels="portable"):  # Avoids compiling kernels for unusual dtypes.
            yield lambda: xc.load_model(path).apply(PHOTO)


def generate_table_cases(directory, rng):
    path = directory / "table.csv"

    def check_table():
        assert np.isfinite(xc.read_table(path).values).all()

    while True:
        rows = [
            ["name", "a", "b"],
            *([f"row{i}", str(i * i), f"{i}.5"] for i in range(rng.randint(0, 5))),
        ]
        for _ in range(rng.randint(1, 5)):
            rng.choice(rows)[rng.randrange(3)] = "".join(
                rng.choices(EDGE_CASE_CELLS, k=rng.randint(1, 2))
            )
        text = "\n".join(map(rng.choice(",;\t").join, rows))
        path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8", "utf-16"])))
        yield check_table


def generate_k_range_cases(directory, rng):
    tokens = ["", "0", "2", "8", "..", ".", "-", " ", "٣", "9" * 5000, "1e3", "\n", "999999999"]

    def check_k_range():
        assert 0 < len(k_range := parse_k_range("".join(rng.choices(tokens, k=3)))) <= 200
        assert k_range[0] >= 1

    while True:
        yield check_k_range


CASE_GENERATORS = {
    "images": generate_image_cases,
    "models": generate_model_cases,
    "tables": generate_table_cases,
    "ranges": generate_k_range_cases,
}


def main(target, n_cases):
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    n_rejected = 0
    with tempfile.TemporaryDirectory() as directory:
        cases = CASE_GENERATORS[target](Path(directory), random.Random(0))
        for _, run_case in zip(range(int(n_cases)), cases, strict=False):
            faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
            try:
                run_case()
            except (ValueError, MemoryError) as error:
                if not 10 < len(str(error)) < 600:
                    raise
                n_rejected += 1
    print(n_rejected)


if __name__ == "__main__":
    main(*sys.argv[1:])
