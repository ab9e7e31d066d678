from surerun_tool_gateway.main import main

main()
