from surerun_model_gateway.main import main

main()
