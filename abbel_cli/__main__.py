from abbel_cli.cli import main

main()
