from surerun_runtime.main import main

main()
