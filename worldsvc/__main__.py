from worldsvc.cli import main

main()
