from noria.cli.main import main

main()
