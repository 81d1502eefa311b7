"""Time and memory to load WebShop and Search-QA, at their size and at ten times it.

python -m benchmarks.loading --webshop FOLDER --searchqa FOLDER

The copies get new ids and a fifth of their words changed, so that the vocabulary grows too.
"""

import json
import multiprocessing
import re
import resource
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tyro

from envs import SearchQA, WebShop
from worlds.tables import read_rows


def _varied(text: str, copy: int) -> str:
    def vary(word: re.Match) -> str:
        return word[0] + "x" * copy * (zlib.crc32(word[0].encode()) % 5 == 0)

    return re.sub("[a-z]{4,}", vary, text)


def enlarge_shop(source: Path, target: Path, times: int) -> None:
    products = [row.fields for row in read_rows(source / "items_shuffle_1000.json")]
    notes = json.loads((source / "items_ins_v2_1000.json").read_bytes())
    items, new_notes = list[dict](), {}
    for copy in range(times):
        for product in products:
            asin, description = f"{len(items):010d}", _varied(product["full_description"], copy)
            items.append(product | {"asin": asin, "full_description": description})
            new_notes[asin] = notes.get(product["asin"], {})
    (target / "items_shuffle_1000.json").write_text(json.dumps(items), "utf-8")
    (target / "items_ins_v2_1000.json").write_text(json.dumps(new_notes), "utf-8")


def enlarge_questions(source: Path, target: Path, times: int) -> None:
    for name, field in (("corpus", "contents"), ("train", "question"), ("test", "question")):
        with (target / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            for row in read_rows(source / f"{name}.jsonl"):
                for copy in range(times):
                    text = f"{_varied(row.fields[field], copy)} {copy}"
                    print(json.dumps(row.fields | {field: text}), file=file)


def measure(env: type[WebShop | SearchQA], folder: Path) -> tuple[float, float, float]:
    """Processor seconds, and the peak megabytes before and after (as Linux counts them)."""
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    env(str(folder)).tasks("train")
    seconds = time.process_time() - began
    return seconds, before / 1024, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(webshop: Path, searchqa: Path, times: int = 10) -> None:
    fresh = multiprocessing.get_context("spawn")  # a process per load, so that peaks do not mix
    jobs = (WebShop, webshop, enlarge_shop), (SearchQA, searchqa, enlarge_questions)
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        for env, folder, enlarge in jobs:
            with tempfile.TemporaryDirectory() as large:
                pool.submit(enlarge, folder, Path(large), times).result()
                seconds, base, peak = pool.submit(measure, env, folder).result()
                longer, _, higher = pool.submit(measure, env, Path(large)).result()
            print(
                f"{env.__name__}: {seconds:.1f} s and {peak:.0f} MB. At {times} times the size: "
                f"{longer / seconds:.1f} times the time, and {(higher - base) / (peak - base):.1f} "
                f"times the memory beyond the interpreter's {base:.0f} MB."
            )


if __name__ == "__main__":
    tyro.cli(main)
