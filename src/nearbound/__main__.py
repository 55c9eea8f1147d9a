from nearbound.cli import main

main()
