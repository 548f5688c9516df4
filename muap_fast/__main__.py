from muap_fast.cli.main import main

main()
