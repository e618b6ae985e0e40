from papayya.cli import main

main()
