"""A run's spans as a tree, with time, tokens and cost in columns."""

from collections.abc import Iterator

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text
from rich.tree import Tree

from surerun import Record
from surerun_cli.render import text
from surerun_cli.render.output import console, status, styled

_INDENT = 4
_PIPE_WIDTH = 120
_STEPS = ("model", "tool", "compensation", "approval")


def print_trace(trace: Record, *, full: bool = False) -> None:
    """Prints what `Client.trace` returned. Inputs and outputs get one line each, unless `full`."""
    spans: list[Record] = trace.spans
    depths: dict[str, int] = {}
    for span in spans:
        depths[span.id] = depths.get(span.parent_id, -1) + 1
    rows = [(_title(span), _figures(span, spans[0])) for span in spans]
    title_width = max(
        (title.cell_len + depths[s.id] * _INDENT for s, (title, _) in zip(spans, rows, strict=True)), default=0
    )
    widths = [max(map(len, column)) for column in zip(*(figures for _, figures in rows), strict=True)]

    top = Tree("", hide_root=True, guide_style="dim")
    nodes: dict[str, Tree] = {}
    for span, (title, figures) in zip(spans, rows, strict=True):
        title.align("left", title_width - depths[span.id] * _INDENT)
        title.append("".join(f"  {cell:>{width}}" for cell, width in zip(figures, widths, strict=True) if width))
        title.rstrip()
        nodes[span.id] = nodes.get(span.parent_id, top).add(Group(title, *_details(span, full)))
    console(width=None if console().is_terminal else _PIPE_WIDTH).print(top)


def _title(span: Record) -> Text:
    words = [styled(str(span.step), "dim")] if span.step and span.kind in _STEPS else []
    words.append(styled(span.kind, "bold magenta" if span.kind == "takeover" else ""))
    if span.name:
        words.append(styled(text.excerpt(span.name, 64), "bold"))
    if span.attempt > 1 and span.kind != "wait":
        words.append(styled(f"attempt {span.attempt}", "yellow"))
    if span.status not in ("ok", ""):
        words.append(status(span.status))
    return Text(" ").join(words)


def _figures(span: Record, run: Record) -> tuple[str, ...]:
    offset = (
        f"+{(span.started_at - run.started_at).total_seconds():.2f} s" if span.parent_id and span.started_at else ""
    )
    return offset, text.duration(span.duration_ms / 1000), text.tokens(span.usage), text.cost(span.usage)


def _details(span: Record, full: bool) -> Iterator[Table]:
    if span.kind == "takeover":
        yield _marked("!", "The worker was lost, and another went on from the last durable step.", "magenta")
    elif span.kind == "fork":
        yield _marked("!", f"What came before step {span.step} is in that run's trace.", "dim")
    for mark, value in (("→", span.input), ("←", span.output)):
        if value is not None and value != "":
            yield _marked(mark, text.content(value) if full else text.excerpt(value, 300), "dim", one_line=not full)
    if span.error and span.kind != "wait":  # a wait's error is that of the attempt before it
        message = text.problem(span.error)
        yield _marked("!", message if full else text.excerpt(message, 500), "red")


def _marked(mark: str, message: str, style: str, *, one_line: bool = False) -> Table:
    body = styled(message, style)
    body.no_wrap, body.overflow = one_line, "ellipsis" if one_line else "fold"
    grid = Table.grid(Column(min_width=4, no_wrap=True), Column())
    grid.add_row(styled(f"  {mark}", style), body)
    return grid
