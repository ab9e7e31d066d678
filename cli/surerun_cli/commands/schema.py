"""`surerun schema`."""

from pathlib import Path

import click

from surerun import Invalid
from surerun_cli.commands.conventions import json_option
from surerun_cli.render.output import print_json, say
from surerun_harness.json_schemas import SCHEMAS, schema_of
from surerun_harness.scaffolding import schema_files


@click.command()
@click.argument("kind", type=click.Choice(list(SCHEMAS)), required=False)
@click.option(
    "--out", metavar="DIR", type=click.Path(file_okay=False, path_type=Path), help="Write them all there, as KIND.json."
)
@json_option
def schema(kind: str | None, out: Path | None, as_json: bool) -> None:
    """Print the JSON Schema of a kind of file, for an editor's completion and checks.

    \b
    A YAML file names its schema in its first line:
      # yaml-language-server: $schema=.schemas/suite.json
    """
    if kind and not out:
        return print_json(schema_of(kind))
    if kind or not out:
        raise click.UsageError(f"Give one of {', '.join(SCHEMAS)}; or else --out DIR for them all.")
    texts = {out / name: text for name, text in schema_files().items()}
    try:
        out.mkdir(parents=True, exist_ok=True)
        for path, text in texts.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Invalid(f"Cannot write {error.filename}: {error.strerror}. Choose another --out.") from None
    return print_json({"files": list(map(str, texts))}) if as_json else say(f"Wrote {', '.join(map(str, texts))}.")
