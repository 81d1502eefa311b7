"""Rows from the files that users bring: JSON lines, JSON, CSV and parquet."""

import codecs
import csv
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from worlds import InputError

MAX_FILE_BYTES = 1_000_000_000
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_SPLIT_WORDS = {"train": "train", "test": "test"}
_SPLIT_WORDS |= dict.fromkeys(["dev", "val", "valid", "validation"], "validation")
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True)
class Row:
    where: str  # "FILE, line 3"
    fields: Any

    def get(self, *paths: str) -> Any:
        """The value at the first of these dotted paths that has one. Names ignore case."""
        for path in paths:
            value = self.fields
            for name in path.split("."):
                keys = value if isinstance(value, dict) else {}
                value = next((keys[key] for key in keys if fold(key) == name), None)
            if value not in (None, "", []):
                return value
        return None

    def text(self, *paths: str) -> str:
        """Like `get`, for a field that must be there."""
        value = self.get(*paths)
        if value is None or not (text := self.as_text(value, paths[0]).strip()):
            raise self.error(f'it has no "{paths[0]}"')
        return text

    def texts(self, *paths: str) -> list[str]:
        """An optional list. A single value counts as a list of one."""
        value = self.get(*paths)
        values = [] if value is None else value if isinstance(value, list) else [value]
        return [self.as_text(each, paths[0]) for each in values]

    def as_text(self, value: Any, name: str) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
            raise self.error(f'its "{name}" holds {repr(value)[:40]}, not text')
        if isinstance(value, float) and value.is_integer():  # as data frames write 1961
            value = int(value)
        return str(value).replace("\r\n", "\n").encode(errors="replace").decode()

    def error(self, reason: str) -> InputError:
        return InputError(f"{self.where}: {reason}. Mend that row or remove it.")


class _Question(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def text(self) -> str: ...


Item = TypeVar("Item", bound=_Question)


def fold(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def data_files(folder: Path) -> list[Path]:
    """The folder's tables. If it has none but a corpus, those of its subfolders too."""
    if not folder.is_dir():
        raise InputError(f"--data: {folder} is not a folder. Name the folder that holds the files.")
    own, below = (
        sorted(p for p in folder.glob(pattern) if p.suffix.lower() in _SUFFIXES and p.is_file())
        for pattern in ("[!.]*", "[!.]*/[!.]*")
    )
    return own + below if all(map(is_corpus, own)) else own


def is_corpus(path: Path) -> bool:
    return path.stem.lower() in ("corpus", "wiki-18")


def split_of(path: Path) -> str | None:
    """The split that a word of the file's name gives: train, validation or test."""
    words = re.findall("[a-z]+", path.stem.lower())
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


def data_set_of(path: Path) -> str:
    """What stands before the split in the file's name, or else the name of its folder."""
    split = rf"(?<![a-z])(?:{'|'.join(_SPLIT_WORDS)})(?![a-z])"
    return re.split(split, path.stem.lower())[0].strip("_-. ") or path.resolve().parent.name


def held_out(splits: dict[str, list[Item]]) -> dict[str, list[Item]]:
    """Each split sorted by id and without repeats, and training without any held-out text."""

    def key(item: Item) -> str:
        return " ".join(item.text.lower().split()).rstrip("?")

    reserved = {key(item) for split in splits if split != "train" for item in splits[split]}
    kept = {}
    for split, items in splits.items():
        by_id = {item.id: item for item in items if split != "train" or key(item) not in reserved}
        if not by_id:
            raise InputError("--data: every training question is also a held-out one. Part them.")
        kept[split] = [by_id[name] for name in sorted(by_id)]
    return kept


def read_rows(path: Path) -> Iterator[Row]:
    """Every row, as an object. Blank lines, a BOM, UTF-16 and any line ending are fine."""
    suffix, count = path.suffix.lower(), 0
    readers = {".parquet": _parquet_rows, ".csv": _csv_rows, ".tsv": _csv_rows}
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes. Use a part.")
        for row in readers.get(suffix, _json_rows)(path):
            if not isinstance(row.fields, dict):
                raise row.error("it is not an object with named fields")
            count += 1
            yield row
    except UnicodeError as error:
        lines = enumerate(path.read_bytes().splitlines(), 1)
        bad = next((n for n, line in lines if "\ufffd" in line.decode(errors="replace")), 1)
        raise InputError(f"{path}, line {bad}: it is not UTF-8. Save the file so.") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}. Fetch it again.") from error
    if not count:
        raise InputError(f"{path} has no rows. Fill it or remove it.")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(2)
    return "utf-16" if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def _json_rows(path: Path) -> Iterator[Row]:
    """One object per line is streamed. An array, or objects over several lines, is read whole."""
    with path.open(encoding=_encoding(path)) as file:
        started = False
        for number, raw in enumerate(file, 1):
            if not (line := raw.strip().lstrip("\ufeff")):  # joined files keep their BOMs
                continue
            if not started and not (line.startswith("{") and line.endswith("}")):
                yield from _json_values(path, raw + file.read(), number)
                return
            started = True
            yield from _json_values(path, line, number)


def _json_values(path: Path, text: str, line: int) -> Iterator[Row]:
    text, decoder, first_line = text.rstrip(), json.JSONDecoder(), line
    in_array = text.lstrip().startswith("[")
    position, counted, item = text.index("[") + 1 if in_array else 0, 0, 0
    while True:
        position = _BETWEEN_ROWS.match(text, position).end()  # type: ignore[union-attr]
        if text[position : position + 2] == ("]" if in_array else ""):
            return
        line, counted, item = line + text.count("\n", counted, position), position, item + 1
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            line = first_line + error.lineno - 1 if hasattr(error, "lineno") else line
            reason = getattr(error, "msg", error)
            raise InputError(f"{path}, line {line}: it is not JSON ({reason}). Mend it.") from error
        yield Row(f"{path}, line {line}" + (f", item {item}" if in_array else ""), value)


def _csv_rows(path: Path) -> Iterator[Row]:
    encoding = _encoding(path)
    try:
        path.read_text(encoding)
    except UnicodeError:
        encoding = "cp1252"  # what Excel on Windows calls plain CSV
    with path.open(encoding=encoding, newline="") as file:
        lines = file.readlines()
    if lines and re.fullmatch(r"sep=.\s*", lines[0]):
        lines[0] = "\n"
    delimiter = max(",;\t|", key="".join(lines[:20]).count)
    headings = (line for line in lines[:20] if re.search("question|problem", line, re.IGNORECASE))
    if heading := next((line for line in headings if re.search("[,;\t|]", line)), None):
        delimiter = max(",;\t|", key=heading.count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: Sequence[str] = []
    line = 1
    try:
        for cells in reader:
            row = Row(f"{path}, line {line}", dict(zip(header, cells, strict=False)))
            line, filled = reader.line_num + 1, sum(bool(cell.strip()) for cell in cells)
            if not header:
                header = cells if filled > 1 else []  # a title may stand above the header
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise row.error(f"it has {len(cells)} cells under {len(header)} headings")
            elif filled and cells != header:
                yield row
    except csv.Error as error:
        raise Row(f"{path}, line {line}", {}).error(f"it is not CSV ({error})") from error


def _parquet_rows(path: Path) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(
            f"reading {path} needs pyarrow, the package's parquet extra: pip install pyarrow"
        ) from error
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        for number, fields in enumerate((row for x in batches for row in x.to_pylist()), 1):
            yield Row(f"{path}, row {number}", fields)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not parquet ({error}). Fetch it again.") from error
