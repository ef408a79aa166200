from fsmount.cli.main import main

main()
