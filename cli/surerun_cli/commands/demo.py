import click


@click.command()
@click.option("--kafka", is_flag=True, help="Carry events through Apache Kafka and Debezium.")
@click.option(
    "--model",
    metavar="MODEL",
    help="ollama/NAME, openai/NAME or local/REPOSITORY; with --base-url, the server's own name for the model.",
)
@click.option("--base-url", metavar="URL", help="Any OpenAI-compatible server, such as http://127.0.0.1:8000/v1.")
@click.option("--api-key-env", metavar="VARIABLE", help="The environment variable that holds the server's API key.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")
def demo(kafka: bool, model: str | None, base_url: str | None, api_key_env: str | None, as_json: bool) -> None:
    """Watch a run survive a crash, on a throw-away stack.

    A model answers a question by calling an HTTP tool. The runtime is killed during the call, and the same run
    finishes without calling the tool again. Then a second app runs. The default model runs on this machine and needs
    no API key; the first use downloads it.
    """
    from surerun_cli.demo.definitions import choose_model
    from surerun_cli.demo.story import tell
    from surerun_cli.render.output import print_json, remark
    from surerun_cli.render.text import safe

    chosen = choose_model(model, base_url, api_key_env)
    outcomes = tell(chosen, kafka=kafka, quiet=as_json)
    problem = outcomes[-1].problem
    if as_json:
        profile, runs = "kafka" if kafka else "embedded", [outcome.to_json() for outcome in outcomes]
        print_json({"ok": not problem, "profile": profile, "model": chosen.model, "runs": runs})
    if problem:
        raise click.ClickException(safe(problem))
    remark("\nThe demo's stack is gone. `surerun up` starts one of your own.")
