from surerun_control.main import main

main()
