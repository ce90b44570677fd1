"""Text and Markdown."""

from collections.abc import Iterator

from markdown_it import MarkdownIt

from noria.text.files import decode_text
from noria.workflows.documents.passages import Run


def read_text(data: bytes) -> Iterator[Run]:
    for number, line in enumerate(decode_text(data, "it").split("\n"), 1):
        yield Run(f"{line}\n", line=number)


def read_markdown(data: bytes) -> Iterator[Run]:
    runs = list(read_text(data))
    # To the parser, a stray carriage return would be one more line.
    source = "".join(run.text for run in runs).replace("\r", " ")
    blocks = MarkdownIt().disable("inline").parse(source)
    spans = (block.map for block in blocks if block.type == "heading_open" and block.map)
    headings = {index for span in spans for index in range(*span)}
    return (run._replace(is_heading=index in headings) for index, run in enumerate(runs))
