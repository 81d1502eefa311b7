"""A set of questions with the retriever that serves them, and their reference paths."""

import re
from collections.abc import Iterable
from pathlib import Path

from agent_opd.worlds import InputError, hub, user_path
from agent_opd.worlds.searchqa import generator, retrievers
from agent_opd.worlds.searchqa.questions import (
    Passage,
    Question,
    own_passages,
    parse_question,
    question_tables,
)
from agent_opd.worlds.searchqa.retrievers import Embedded, Remote
from agent_opd.worlds.searchqa.rules import mentions, normalise
from agent_opd.worlds.split_files import (
    Table,
    data_set_of,
    held_out,
    is_corpus,
    log,
    name_unread,
    tables_in,
)
from agent_opd.worlds.tables import read_rows

_OFFICIAL = "PeterJinGo/nq_hotpotqa_train", ["train.parquet", "test.parquet"]


def load(
    data: str, url: str, folder_name: str = ""
) -> tuple[dict[str, list[Question]], Embedded | Remote]:
    """The questions by split, and their retriever. `data` is "generated", "official" or a folder.
    With a `url`, no corpus is read."""
    remote = Remote(url) if url else None
    if data == "generated":
        splits, corpus = generator.generate()
        return held_out(splits), remote or Embedded(corpus)
    if data == "official" and not remote:
        raise InputError(f"the official corpus has 21 million passages. {retrievers.USE_A_SERVER}")
    if data == "official":
        tables = [Table(x, Path(x.name), data_set_of(x)) for x in hub.fetch(*_OFFICIAL)]
    else:
        tables = tables_in(user_path(data), folder_name)
    by_split = question_tables(tables)
    paths = [table.path for of_split in by_split.values() for table in of_split]
    corpora = [table.path for table in tables if is_corpus(table.path)]
    if data != "official":
        name_unread(user_path(data), {*paths, *([] if remote else corpora)})
    if len(corpora) > 1 and not remote:
        raise InputError(f"--data: there are two corpora, {corpora[0]} and {corpora[1]}. Keep one.")
    passages: Iterable[Passage] = ()
    if corpora and not remote:
        passages = retrievers.read_corpus(corpora[0])
        log.info(f"  corpus: {corpora[0].name}")
    elif not remote:
        retrievers.check_size(paths)

    splits, carried = dict[str, list[Question]](), dict[Passage, None]()
    for split, table in [(name, each) for name in by_split for each in by_split[name]]:
        questions = []
        for row in read_rows(table.path):
            questions.append(parse_question(row, table.data_set))
            if remote or corpora:
                continue
            if not (own := list(own_passages(row))):
                raise InputError(
                    f"{row.where} carries no paragraphs, and {data} has no corpus.jsonl. Add the "
                    "corpus, or give --retriever the URL of a server."
                )
            carried |= dict.fromkeys(own)
        log.info(f"  {split}: {len(questions):,} from {table.name}")
        splits.setdefault(split, []).extend(questions)
    return held_out(splits), remote or Embedded(carried or passages)


def reference_queries(question: Question, retriever: Embedded | Remote, most: int) -> list[str]:
    """Ours: search the question, then each supporting title that has been named but not shown.
    A title that nothing has named would leak the answer. Empty if that does not find the answer."""
    queries, shown = [question.text], retriever.search(question.text)

    def supporting(title: str) -> list[Passage]:
        ids = question.supporting_ids if isinstance(retriever, Embedded) else []
        return [p for p in shown if p.title == title and (not ids or p.id in ids)]

    while len(queries) < most:
        missing = [title for title in question.supporting_titles if not supporting(title)]
        names = [re.sub(r"\s*\([^()]*\)$", "", title) for title in missing]
        known = [question.text, *(passage.contents for passage in shown)]
        named = [name for name in names if any(mentions(text, [name]) for text in known)]
        if not (untried := [name for name in named if name not in queries]):
            break
        queries.append(untried[0])
        shown = shown + retriever.search(untried[0])

    support = [supporting(title) for title in question.supporting_titles] or [shown]
    answered = any(mentions(p.contents, question.answers) for found in support for p in found)
    yes_or_no = question.supporting_titles and {*map(normalise, question.answers)} <= {"yes", "no"}
    return queries if most > 0 and all(support) and (answered or yes_or_no) else []
