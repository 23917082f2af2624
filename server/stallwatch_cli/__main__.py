from stallwatch_cli import main

main()
