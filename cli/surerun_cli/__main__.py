from surerun_cli.main import main

main(prog_name="surerun")
