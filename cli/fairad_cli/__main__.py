from fairad_cli.main import main

main()
